"""A run that is prepared by the real trainer and never started: `check_data`, `check --data` and `preview`."""
