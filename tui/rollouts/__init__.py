"""The pane that shows a group's completions side by side."""
