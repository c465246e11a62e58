"""Rules about the handlers."""
