"""One module for each method or family: its settings, what it needs, and the names of its code. None imports MLX."""
