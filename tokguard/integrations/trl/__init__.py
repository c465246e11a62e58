"""The guard inside TRL's trainers."""
