"""The pane that shows the bandit's buckets."""
