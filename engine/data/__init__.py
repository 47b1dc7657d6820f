"""Rows from files, the hub and bundled tasks, and the order in which they are drawn."""
