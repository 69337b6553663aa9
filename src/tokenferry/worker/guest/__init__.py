"""When a worker leaves the machine to its owner: outside its hours, and while a game runs."""
