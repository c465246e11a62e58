"""Reports and token previews, for the terminal and as HTML."""
