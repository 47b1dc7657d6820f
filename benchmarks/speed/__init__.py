"""Tiller beside its peers, and what the app costs: `python -m benchmarks.speed`."""
