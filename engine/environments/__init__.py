"""Runs the user's tools and environment in a child process, and replays stored episodes on them."""
