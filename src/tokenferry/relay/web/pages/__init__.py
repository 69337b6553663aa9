"""What a browser sees: shells that hold no fleet details, and the fragments that fill them."""
