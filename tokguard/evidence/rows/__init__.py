"""Raw rows and conversations."""
