"""A run that is prepared by the real trainer and never started: `tokguard check --data` and `tokguard preview`."""
