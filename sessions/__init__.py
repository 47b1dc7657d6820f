"""A run on disk and its life: settings, logs, edits, checkpoints, forks, and the runner."""
