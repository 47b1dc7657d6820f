"""Language models from mlx-lm: loading, prompting, sampling, scoring tokens and exporting."""
