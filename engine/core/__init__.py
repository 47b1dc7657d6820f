"""What every other part speaks in: control, state, records, events and errors. None of it imports MLX."""
