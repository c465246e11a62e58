"""Turns, read back from ids by the chat template's own markers, and held against what a server would send."""
