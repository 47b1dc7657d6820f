"""The pane of an agent's actions and loss terms."""
