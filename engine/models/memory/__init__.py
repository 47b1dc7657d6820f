"""What a pass holds in memory, and how much work fits at once."""
