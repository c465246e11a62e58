"""What `install()` and `tokguard run` hand on to other processes, and hear back. It imports nothing heavy."""
