"""What reaches the loss."""
