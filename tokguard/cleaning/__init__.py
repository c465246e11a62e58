"""From rows with faults to rows that pass the preflight: `clean_data` and `tokguard clean`."""
