"""What the panes show of an agent in its environments."""
