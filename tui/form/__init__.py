"""The form of every setting, generated from their declarations."""
