"""The passes of a network that sampling and training need, in their plain and their fast forms."""
