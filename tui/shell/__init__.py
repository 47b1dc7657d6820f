"""The frame around the panes: launching, the layout, the status lines and help."""
