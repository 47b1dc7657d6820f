"""Disco103 (Oh et al. 2025): a frozen network writes the targets that an agent regresses to.

The networks take MLX's arrays or NumPy's, as `engine.host.arrays` chooses. `xp` is the library of those in hand.

Axis letters: S a trajectory's time steps, T = S − 1 its transitions, B trajectories, A actions, F features.
"""
