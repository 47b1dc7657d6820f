"""A run on disk: its journal, logs, checkpoints and reward code."""
