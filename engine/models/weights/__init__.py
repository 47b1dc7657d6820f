"""Adapters, number formats and quantising."""
