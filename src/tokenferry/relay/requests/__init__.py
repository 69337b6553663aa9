"""The life of a request: wait for a slot, attempt, perhaps attempt again, finish."""
