"""Adapters that turn the events of a host into calls of the guard."""
