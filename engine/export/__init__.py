"""Writes a trained model as an adapter or as a whole model, for other programs to load."""
