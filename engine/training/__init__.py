"""A training step of the group methods, from drawing prompts to the update."""
