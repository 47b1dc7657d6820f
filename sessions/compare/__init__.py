"""Runs in a list, and side by side."""
