"""The public side: routes, the life of a request, worker connections, access and storage."""
