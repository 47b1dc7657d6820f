"""The small copy of an image that a session keeps, so that it can be shown without the data."""

import hashlib
import io

from PIL import Image

from engine.data.pixels import bounded

_MOST_PIXELS = 600_000


def preview(image: Image.Image) -> tuple[str, bytes]:
    """A file's name, which follows from the pixels, and its content."""
    image, content = bounded(image, _MOST_PIXELS), io.BytesIO()
    name = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:20]
    if image.getcolors(256):
        image.save(content, "PNG")
        return f"{name}.png", content.getvalue()
    image.save(content, "JPEG", quality=85)
    return f"{name}.jpg", content.getvalue()
