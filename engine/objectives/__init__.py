"""Objectives, as pure functions of arrays. Axis letters: B completions, T tokens."""
