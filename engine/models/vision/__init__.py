"""What only mlx-vlm's models need."""
