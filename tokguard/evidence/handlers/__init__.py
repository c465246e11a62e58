"""A user's map function or formatter."""
