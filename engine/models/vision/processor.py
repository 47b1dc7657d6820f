"""Loads a model's processor, and applies the image settings to it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from mlx_vlm.utils import load_image_processor, load_processor

from engine.core.errors import InputError
from engine.host.quiet import silenced
from engine.models.text.loading import remote_code_hint
from engine.settings import DataSettings, ModelSettings

# Each family has its own name for cutting an image into tiles.
_UNSPLIT = {
    **dict.fromkeys(("do_image_splitting", "crop_to_patches", "do_pan_and_scan", "slice_mode", "cropping"), False),
    **dict.fromkeys(("max_dynamic_patch", "max_num_tiles", "max_tiles", "max_crops"), 1),
}


def load_vision_processor(folder: Path, settings: ModelSettings, most_pixels: int | None) -> Any:
    transformers.logging.set_verbosity_error()
    try:
        with silenced():
            # Unless told otherwise, mlx-vlm lets a checkpoint's own code run.
            processor = load_processor(folder, add_detokenizer=False, trust_remote_code=settings.trust_remote_code)
            if image_processor := load_image_processor(folder, trust_remote_code=settings.trust_remote_code):
                processor.image_processor = image_processor
    except Exception as error:  # Processors raise whatever they like.
        cause = f"{error!s:.400}{remote_code_hint(error)}"
        raise InputError(f"model.name: no image processor loads from {settings.name}: {cause}") from error
    if most_pixels:
        _stop_enlarging(getattr(processor, "image_processor", None), most_pixels)
    return processor


@contextmanager
def splitting(processor: Any, allowed: bool) -> Iterator[None]:
    owners = [] if allowed else [processor, getattr(processor, "image_processor", None)]
    usual = [(owner, name, getattr(owner, name)) for owner in owners for name in _UNSPLIT if hasattr(owner, name)]
    for owner, name, _ in usual:
        setattr(owner, name, _UNSPLIT[name])
    try:
        yield
    finally:
        for owner, name, value in usual:
            setattr(owner, name, value)


def changed_settings(processor: Any, data: DataSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries of the image processor's config, and of the processor's, that prepare images as the run does."""
    image_processor: Any = getattr(processor, "image_processor", None)
    unsplit: dict[str, Any] = {} if data.image_splitting else _UNSPLIT
    of_images, of_processor = (
        {name: value for name, value in unsplit.items() if hasattr(owner, name)}
        for owner in (image_processor, processor)
    )
    if data.max_pixels and (most := getattr(image_processor, "max_pixels", None)):
        # GLM counts an image's pixels once for each frame of a patch.
        frames = image_processor.temporal_patch_size if "Glm" in type(image_processor).__name__ else 1
        least, most = image_processor.min_pixels, min(most, data.max_pixels * frames)
        of_images |= {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}
    elif data.max_pixels and getattr(image_processor, "max_image_size", None):
        of_images["size"] = {"longest_edge": image_processor.size["longest_edge"]}
    return of_images, of_processor


def _stop_enlarging(image_processor: Any, most_pixels: int) -> None:
    """Some processors would scale an image that was just shrunk up again."""
    if getattr(image_processor, "min_pixels", None):
        image_processor.min_pixels = min(image_processor.min_pixels, most_pixels)
    if tile := getattr(image_processor, "max_image_size", None):
        size, tile_side = image_processor.size, tile["longest_edge"]
        whole_tiles = max(1, math.isqrt(most_pixels) // tile_side) * tile_side
        size["longest_edge"] = min(size["longest_edge"], whole_tiles)
