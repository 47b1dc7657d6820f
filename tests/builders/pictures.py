"""One picture, saved in every way."""

import io

import numpy as np
from PIL import Image, ImageCms

from tests.builders.vision import writing

PICTURE = writing("007")


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def as_transparent(ink):
    image = Image.new("RGBA", PICTURE.size, ink)
    image.putalpha(PICTURE.convert("L").point(lambda grey: 255 - grey))
    return image


def with_a_transparent_palette_entry():
    image = PICTURE.convert("L").convert("P")
    image.putpalette([*(value for grey in range(255) for value in [grey] * 3), 255, 0, 0])
    return encoded(image, transparency=255)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PICTURE.rotate(90, expand=True), "JPEG", exif=exif, quality=100)


SAVED_AS = {
    "transparent": lambda: encoded(as_transparent("black")),
    "transparent grey": lambda: encoded(as_transparent("black").convert("LA")),
    "palette": lambda: encoded(PICTURE.quantize(), "GIF"),
    "transparent palette": with_a_transparent_palette_entry,
    "grey": lambda: encoded(PICTURE.convert("L")),
    "16-bit grey": lambda: encoded(Image.fromarray(np.asarray(PICTURE.convert("L"), np.uint16) * 257)),
    "float": lambda: encoded(Image.fromarray(np.asarray(PICTURE.convert("L"), np.float32) / 255), "TIFF"),
    "CMYK": lambda: encoded(PICTURE.convert("CMYK"), "JPEG", quality=100),
    "turned by EXIF": turned,
    "with a profile": lambda: encoded(
        PICTURE, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ),
    "with a broken profile": lambda: encoded(PICTURE, icc_profile=b"nonsense"),
}
