"""The small files of a folder, and finding them by name."""
