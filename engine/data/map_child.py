"""The child process that runs the user's `data.map`. Rows come and go as JSON lines in a scratch folder."""

import base64
import inspect
import io
import json
import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from engine.workers.child import Message, Parent
from engine.workers.user_files import describe, find, seed

BYTES = "\0bytes"
_ORIENTATION = 0x0112
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_TIFF_MODES = ("CMYK", "F", "I")
_SECONDS_BETWEEN_PARTS = 0.1


def from_json(value: dict[str, Any]) -> Any:
    """An embedded image is given as PIL's and upright, as `datasets` gives it."""
    if BYTES in value:
        return base64.b64decode(value[BYTES])
    if value.keys() != {"bytes", "path"} or not isinstance(value["bytes"], bytes):
        return value
    from pi_heif import register_heif_opener
    from PIL import Image, ImageOps

    register_heif_opener()
    image, checksum = Image.open(io.BytesIO(value["bytes"])), None
    # Pillow turns a TIFF by itself. A PNG's own `getexif` would decode it.
    if image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION, 1) != 1:
        ImageOps.exif_transpose(image, in_place=True)
        checksum = zlib.crc32(image.tobytes())
    image.info[BYTES] = id(image), value, checksum
    return image


def as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {BYTES: base64.b64encode(value).decode()}
    if hasattr(value, "getpixel"):
        return _original(value) or {"bytes": _encoded(value), "path": None}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike) or hasattr(value, "isoformat"):
        return str(value)
    raise TypeError(f"it returned a {type(value).__name__}, which is not text, a number, a list, a table or an image")


def _original(image: Any) -> Any:
    """What the row held, if the image is unchanged: never decoded, or only turned upright."""
    identity, original, checksum = image.info.get(BYTES, (None, None, None))
    if identity != id(image):
        return None
    return original if (image.readonly if checksum is None else checksum == zlib.crc32(image.tobytes())) else None


def _encoded(image: Any) -> bytes:
    """Without loss. A photo that the map opened itself keeps the tag that turns it."""
    if image.mode not in _PNG_MODES + _TIFF_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    options = {"exif": exif} if (exif := image.getexif()).get(_ORIENTATION, 1) != 1 else {}
    image.save(encoded := io.BytesIO(), "TIFF" if image.mode in _TIFF_MODES else "PNG", **options)
    return encoded.getvalue()


def apply(function: Callable[..., Any], row: dict[str, Any], *index: int) -> str:
    blanks = {name: value for name, value in row.items() if isinstance(value, float) and value != value}
    scans = {name: value.n_frames for name, value in row.items() if getattr(value, "format", None) == "TIFF"}
    row |= dict.fromkeys(blanks)
    if (update := function(row, *index)) is None:
        return ""
    if not isinstance(update, Mapping):
        raise TypeError(f"it returned {update!r:.80}. Return a dict of columns, or None to drop the row")
    row |= {name: value for name, value in blanks.items() if row.get(name, "") is None} | dict(update)
    for name, pages in scans.items():
        if pages > 1 and hasattr(row.get(name), "getpixel") and not _original(row[name]):
            raise TypeError(f"it returned one of the {pages} pages of '{name}'. Return a list of the pages to show")
    return json.dumps(row, default=as_json) + "\n"


def _takes_index(function: Callable[..., Any]) -> bool:
    """A function of two parameters does, as under `with_indices`."""
    parameters = inspect.signature(function).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) == 2


def main() -> None:
    parent = Parent()

    def handle(request: Message) -> Message:
        """`done` gets a byte for each row, and so says where a process died."""
        seed(0)
        function, scratch = find(Path(request["file"]), request["function"]), Path(request["scratch"])
        takes_index, sent_at = _takes_index(function), 0.0
        with (
            (scratch / "given").open() as given,
            (scratch / "mapped").open("w") as mapped,
            (scratch / "done").open("wb", 0) as done,
        ):
            for index, line in enumerate(given):
                if time.monotonic() - sent_at > _SECONDS_BETWEEN_PARTS:
                    parent.send({"done": index})
                    sent_at = time.monotonic()
                seed(index + 1)
                row = json.loads(line, object_hook=from_json)
                mapped.write(apply(function, row, index) if takes_index else apply(function, row))
                done.write(b".")
        return {}

    parent.serve(handle, lambda error, request: describe(error, Path(request["file"]).parent, "data.map_include"))
