"""What an operator sees and does: the overview, orders to running relays, keys and invites."""
