"""Rollouts of several turns: the model writes, the user's code answers, and the model writes again."""
