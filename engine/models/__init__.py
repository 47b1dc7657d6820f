"""Language and vision models: loading them, and running their passes."""
