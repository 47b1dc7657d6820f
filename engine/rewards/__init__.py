"""Reward functions: the built-ins, and the user's own in child processes."""
