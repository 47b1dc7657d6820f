"""What a run would train on and need, found out without its weights."""
