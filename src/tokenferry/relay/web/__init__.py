"""What clients and browsers call: the routes and the pages."""
