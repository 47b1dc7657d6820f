"""The pane of training curves."""
