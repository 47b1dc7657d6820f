"""Searches, follows and rescores the completions that a session has stored."""
