"""The ways a row can hold an image. Problems are raised as ValueError, for the caller to name the row."""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pi_heif import register_heif_opener
from PIL import Image, ImageSequence, UnidentifiedImageError

from engine.core.limits import MOST_IMAGE_PIXELS
from engine.data.fingerprints import file_digest
from engine.data.pixels import as_seen

register_heif_opener()
# Pillow's own limit is below a phone's largest photographs. It refuses at twice this number, and warns from it on.
Image.MAX_IMAGE_PIXELS = MOST_IMAGE_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101
_DIGESTED_BYTES = 1 << 14
_IMAGE_NAME = re.compile(
    r"\.(png|jpe?g|jfif|gif|bmp|tiff?|webp|avif|hei[cf]|hif|p[bgpn]m|jp2|jpe|mpo|tga)\s*$", re.IGNORECASE
)
# A data URI, or bare base64 that begins as a PNG, JPEG, GIF, WebP, TIFF, BMP, HEIC, AVIF or JPEG 2000 does.
_ENCODED = re.compile(
    r"\s*(data:(image/|application/octet-stream)[^,]*;base64,|(b')?(?=iVBORw0KGgo|[/_]9j[/_][\w+/-]{40}|R0lGOD"
    r"|UklGR.{7}RUJQ|SUkqA|TU0AK|Qk[0-3].{5}AAAA|AAAA..Z0eXB(oZW|taW|hdm)|AAAADGpQ))"
)


@dataclass(frozen=True)
class ImageSource:
    """A file, a file's bytes, or a function that draws the image."""

    content: Path | bytes | Callable[[], Image.Image]
    page: int = 0

    def pages(self) -> list["ImageSource"]:
        """A TIFF may hold several."""
        if callable(self.content) or not _is_tiff(self.content):
            return [self]
        with _opened(self.content) as image:
            kinds = [page.getexif().get(_SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(image)]
        pages = [ImageSource(self.content, page) for page, kind in enumerate(kinds) if not kind & _THUMBNAIL_OR_MASK]
        return pages or [self]

    def load(self) -> Image.Image:
        if callable(self.content):
            return as_seen(self.content())
        with _opened(self.content, self.page) as image:
            return as_seen(image)

    def digest(self) -> str:
        """Of a file's two ends only, where its header and its last pixels are. A data set may be very large."""
        if self.page:
            return ""  # The first page's is of the whole file.
        if isinstance(self.content, Path):
            return file_digest(self.content, blocks=2, block_bytes=_DIGESTED_BYTES)
        return "" if callable(self.content) else hashlib.sha256(self.content).hexdigest()

    def check(self, decode: bool) -> None:
        """Without `decode`, only the header is read."""
        if not callable(self.content):
            with _opened(self.content, self.page) as image:
                if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
                    raise ValueError("it is an animation, of which the model would see only the first frame")
                if decode:
                    image.draft(None, (1, 1))  # A JPEG is then read through at an eighth of its size.
                    image.load()


def looks_like_image(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(looks_like_image, value))
    if isinstance(value, dict):
        return looks_like_image(_payload(value))
    if isinstance(value, str):
        return bool(_ENCODED.match(value) or _IMAGE_NAME.search(value))
    return isinstance(value, bytes | ImageSource)


def is_embedded(value: Any) -> bool:
    """As `datasets` embeds an image, or as base64."""
    if isinstance(value, list):
        return any(map(is_embedded, value))
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and looks_like_image(value)
    return isinstance(value, str) and bool(_ENCODED.match(value))


def image_source(value: Any, folder: Path | None) -> ImageSource:
    """Relative paths start at `folder`, which data from the hub does not have."""
    value = _payload(value) if isinstance(value, dict) else value
    if isinstance(value, ImageSource):
        return value
    if isinstance(value, bytes):
        return ImageSource(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("its image is missing" if value in (None, "") else f"its image is {value!r:.60}, not a path")
    if encoded := _ENCODED.match(value):
        try:
            return ImageSource(base64.urlsafe_b64decode(value[encoded.end() :].replace("\\n", "") + "=="))
        except ValueError as error:
            raise ValueError(f"its image is not valid base64 ({error})") from error
    if re.match(r"\s*https?://", value):
        raise ValueError(f"its image is the web address {value:.200}, which Tiller does not fetch. Give a file's path")
    return ImageSource(_path(value, folder))


def without_pixels(value: Any) -> Any:
    """For reward processes and logs: an embedded image leaves only its name, if it has one."""
    if isinstance(value, list):
        return [without_pixels(each) for each in value]
    if isinstance(value, dict):
        return value.get("path") if "bytes" in value else {key: without_pixels(each) for key, each in value.items()}
    is_embedded = isinstance(value, bytes | ImageSource) or (isinstance(value, str) and _ENCODED.match(value))
    return None if is_embedded else value


def _payload(value: dict[str, Any]) -> Any:
    """`datasets` stores bytes or a path, and a message part may nest either under one of several keys."""
    content = next((value[key] for key in ("bytes", "image", "image_url", "path", "url") if value.get(key)), None)
    return _payload(content) if isinstance(content, dict) else content


def _path(written: str, folder: Path | None) -> Path:
    if written.startswith("file://"):
        written = unquote(written.removeprefix("file://"))
    spellings = [Path(each) for each in (written, written.strip().replace("\\", "/"))]
    spellings = [path.expanduser() if path.parts[:1] == ("~",) else path for path in spellings]
    if folder is None and not spellings[0].is_absolute():
        raise ValueError(f"its image {written:.200} is not in the data set. Download both, and give their folder")
    paths = [(folder or Path()) / path for path in spellings]
    try:
        return next((path for path in paths if path.exists()), paths[0])
    except OSError as error:
        raise ValueError(f"its image {written:.60} cannot be read ({error.strerror})") from error


def _is_tiff(content: Path | bytes) -> bool:
    if isinstance(content, bytes):
        return content.startswith(_TIFF_STARTS)
    with suppress(OSError), content.open("rb") as file:
        return file.read(4) in _TIFF_STARTS
    return False


@contextmanager
def _opened(content: Path | bytes, page: int = 0) -> Iterator[Image.Image]:
    name = f"its image {content}" if isinstance(content, Path) else "its embedded image"
    try:
        with Image.open(content if isinstance(content, Path) else io.BytesIO(content)) as image:
            if page:
                image.seek(page)
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} has more than the limit of {MOST_IMAGE_PIXELS // 10**6} million pixels") from error
    except FileNotFoundError as error:
        raise ValueError(f"{name} does not exist") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"{name} is damaged, or in a format that Pillow does not read") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read ({getattr(error, 'strerror', None) or error})") from error
