"""Chooses the rows that a run trains on: in shuffled epochs, by a bandit over buckets, or prompt by prompt."""
