"""The pane of presets and saved sessions, and their preview."""
