"""Disco103 (Oh et al. 2025): a frozen network writes the targets that an agent regresses to.

Axis letters: S a trajectory's time steps, T = S − 1 its transitions, B trajectories, A actions, F features.
"""
