"""What a model knew before it was trained: a check of it, and a replay that keeps it. The prompts are model-written."""
