"""The runner, which drives a trainer and obeys commands."""
