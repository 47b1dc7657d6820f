"""Sends a run's metrics and sample groups to experiment trackers."""
