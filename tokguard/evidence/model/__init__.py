"""The live model, against the rows."""
