"""A training step of each method, from drawing rows to the update."""
