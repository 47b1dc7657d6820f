"""Vision-language models from mlx-vlm: loading, prompting with images, and passes that share an image's features."""
