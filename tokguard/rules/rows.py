"""Rules about the rows."""
