"""Turns an image of any mode and orientation into the RGB picture that a viewer would show."""

import contextlib
import io
import math

import numpy as np
from PIL import Image, ImageCms, ImageOps

_NEARLY_WHITE = 225


def as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image)
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _in_srgb(image, profile)
    seen = colours if opacity is None else _on_a_page(colours, opacity)
    seen.info.clear()  # Whoever takes it next must not turn or convert it again.
    return seen


def bounded(image: Image.Image, most_pixels: int | None) -> Image.Image:
    """Shrunk to at most that area, in proportion."""
    if most_pixels is None or image.width * image.height <= most_pixels:
        return image
    scale = math.sqrt(most_pixels / (image.width * image.height))
    width, height = (min(most_pixels, max(1, int(side * scale))) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    brightest = float(values.max())
    scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((scale for scale in scales if brightest <= scale), brightest)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("L", "CMYK"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB").convert("RGB")
    if profile:
        # Viewers pass over a profile that is damaged, or is for another colour space.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _on_a_page(colours: Image.Image, opacity: Image.Image) -> Image.Image:
    """A white one, unless the drawing is itself white and would vanish."""
    on_white = Image.composite(colours, Image.new("RGB", colours.size, "white"), opacity)
    vanishes = np.asarray(on_white).min() >= _NEARLY_WHITE and np.asarray(opacity).any()
    return Image.composite(colours, Image.new("RGB", colours.size, "black"), opacity) if vanishes else on_white
