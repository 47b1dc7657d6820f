"""Figures, episodes and reports as the text that the app and the command line both show."""
