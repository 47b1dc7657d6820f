"""The frame around the panes: their layout, the help, and quiet garbage collection."""
