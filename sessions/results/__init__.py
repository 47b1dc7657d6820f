"""Tests and exports a checkpoint."""
