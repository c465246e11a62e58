"""Rules about data files."""
