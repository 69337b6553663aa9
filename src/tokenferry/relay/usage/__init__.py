"""What was used and who earned what, for the store, the log, the metrics and the pages."""
