"""The screens that find out why a run went wrong, and mend it."""
