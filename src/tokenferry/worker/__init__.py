"""The side beside the engine: dialling, engine discovery and calls, supervising processes."""
