"""Runs the user's tools and environment in a child process, where their rewards run too."""
