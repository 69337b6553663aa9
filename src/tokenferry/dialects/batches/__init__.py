"""What a client sends for a batch, read a piece at a time."""
