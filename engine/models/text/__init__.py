"""What only mlx-lm's models need."""
