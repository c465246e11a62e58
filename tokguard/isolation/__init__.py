"""Calling a user's code without a trace: which code may be run ahead of the host, and how."""
