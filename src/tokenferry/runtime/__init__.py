"""The Trio and process plumbing that relay and worker share."""
