"""The pane that shows the curriculum: the bandit's buckets, or the outcomes of the prompts."""
