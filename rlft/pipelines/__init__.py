"""Each command builds its parts here, and runs them."""
