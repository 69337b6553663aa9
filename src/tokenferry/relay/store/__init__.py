"""What outlives the process. Never on the token path."""
