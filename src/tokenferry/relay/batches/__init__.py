"""Files, and the batches that run from them."""
