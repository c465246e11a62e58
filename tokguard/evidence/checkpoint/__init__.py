"""A saved folder, its seal and its damage."""
