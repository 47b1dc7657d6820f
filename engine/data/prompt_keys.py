"""Tells whether two rows ask the same thing, so that a held-out prompt is never among the training rows."""

import hashlib
import json

from engine.data.shapes import Example


def prompt_key(example: Example) -> str:
    asked = [example.prompt, [image.digest() for image in example.images]]
    return hashlib.blake2b(json.dumps(asked, default=str).encode(), digest_size=8).hexdigest()
