"""Who may call, and who may serve."""
