"""From messages and images to tokens and pixels, through the model's own template and processor."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from mlx_lm.tokenizer_utils import NaiveStreamingDetokenizer, TokenizerWrapper
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import (
    load_image_processor,
    load_processor,
    prepare_inputs,
    resolve_eos_token_ids,
    should_add_special_tokens,
)
from PIL import Image

from engine.core.errors import InputError
from engine.core.records import Message, as_turns
from engine.host.quiet import silenced
from engine.models.backend import cause_of
from engine.settings import DataSettings, ModelSettings, Settings
from engine.tokens.chat import CUT, Chat
from engine.tokens.prompt import Prompt

_MEDIA_TOKEN_KEY = re.compile(r"(image|img|video|vision|audio|boi|eoi)\w*_token_(id|index)")
_PROBE_TEXT = "12+34="
# Each family has its own name for cutting an image into tiles.
_UNSPLIT = {
    **dict.fromkeys(("do_image_splitting", "crop_to_patches", "do_pan_and_scan", "slice_mode", "cropping"), False),
    **dict.fromkeys(("max_dynamic_patch", "max_num_tiles", "max_tiles", "max_crops"), 1),
}


class VisionChat(Chat):
    def __init__(self, folder: Path, model_config: Any, settings: Settings) -> None:
        self._model_config, self._splits_images = model_config, settings.data.image_splitting
        self.processor = load_vision_processor(folder, settings.model, settings.data.max_pixels)
        super().__init__(folder, vars(model_config), settings)
        self._reply_prefix = self._space_before_replies()
        try:
            self.probe = self._probe()
        except ValueError as error:
            raise InputError(f"model.name: {settings.model.name} cannot be shown an image: {error}.") from error
        self.image_tokens = self._image_tokens()

    def decode(self, prompt: Prompt, token_ids: list[int]) -> str:
        return super().decode(prompt, token_ids).removeprefix(self._reply_prefix)

    def _load_tokenizer(self, folder: Path, config: dict[str, Any], settings: Settings) -> TokenizerWrapper:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        end_tokens = resolve_eos_token_ids(config.get("eos_token_id"), tokenizer)
        end_tokens += getattr(self.processor, "additional_eos_token_ids", [])
        return TokenizerWrapper(tokenizer, NaiveStreamingDetokenizer, eos_token_ids=end_tokens)

    def _uses_template(self, settings: Settings) -> bool:
        return True  # Only a template can say where an image goes.

    def _encode_prompt(self, text: str, images: Sequence[Image.Image]) -> Prompt:
        # A processor tokenises a text whole, so a space of no width has to keep the two parts apart.
        return self._encode(text.replace(CUT, "\u200b"), images, self._splits_images)

    def _apply_template(self, turns: list[Message], images: int, **options: Any) -> str:
        text = apply_chat_template(self.processor, self._model_config, turns, num_images=images, **options)
        return str(text["content"] if isinstance(text, dict) else text)

    def _template_source(self) -> str:
        return str(getattr(self.processor, "chat_template", None) or super()._template_source())

    def _encode(self, text: str, images: Sequence[Image.Image], split: bool) -> Prompt:
        inputs = self._process(text, images, split)
        bos = self._tokenizer.bos_token
        if bos and text.startswith(bos) and inputs["input_ids"][0, :2].tolist() == [self._tokenizer.bos_token_id] * 2:
            inputs = self._process(text.removeprefix(bos), images, split)
        token_ids = inputs.pop("input_ids")[0].tolist()
        if not images:
            return Prompt(token_ids, self._opened_tag(text))
        digest = hashlib.sha256(repr((token_ids, [image.size for image in images])).encode())
        for image in images:
            digest.update(image.tobytes())
        return Prompt(token_ids, self._opened_tag(text), inputs, digest.hexdigest())

    def _process(self, text: str, images: Sequence[Image.Image], split: bool) -> dict[str, Any]:
        config = self._model_config
        try:
            with silenced(), splitting(self.processor, split):
                inputs: dict[str, Any] = prepare_inputs(
                    self.processor,
                    images=list(images) or None,
                    prompts=text,
                    image_token_index=getattr(config, "image_token_index", None),
                    add_special_tokens=should_add_special_tokens(config.model_type, self.processor),
                )
        except Exception as error:  # Processors raise whatever they like.
            cause = str(error).removeprefix("Failed to process inputs with error: ").rstrip(".")
            raise ValueError(f"the model's processor refused it ({cause:.300})") from error
        return inputs

    def _probe(self) -> Prompt:
        """A short prompt with a small image, to try the model on. It is not square, so rows and columns differ."""
        image = Image.radial_gradient("L").resize((168, 112)).convert("RGB")
        probe = self._encode(self._render(as_turns(_PROBE_TEXT), True, images=1), [image], split=False)
        if probe.image_inputs.get("pixel_values") is None:
            raise ValueError("its processor gives no pixels. Check that its processor's config files are there")
        return probe

    def _image_tokens(self) -> set[int]:
        """Those that the config names, and the special ones that an image adds to a prompt."""
        config, tokenizer = vars(self._model_config), self._tokenizer
        named = {value for key, value in config.items() if _MEDIA_TOKEN_KEY.fullmatch(key) and isinstance(value, int)}
        added = self._special.intersection(self.probe.token_ids).difference(self.encode(_PROBE_TEXT).token_ids)
        return (named | added) - self.end_tokens - {tokenizer.bos_token_id}

    def _space_before_replies(self) -> str:
        """After `Assistant:` the model writes a space, which is the template's and no part of the reply."""
        question, reply = {"role": "user", "content": "Hello."}, "That is all."
        try:
            asked = self._render([question], add_generation_prompt=True)
            answered = self._render([question, {"role": "assistant", "content": reply}], add_generation_prompt=False)
        except InputError:
            return ""
        between = answered.partition(reply)[0].removeprefix(asked)
        return between if between.isspace() else ""


def load_vision_processor(folder: Path, settings: ModelSettings, most_pixels: int | None) -> Any:
    transformers.logging.set_verbosity_error()
    try:
        with silenced():
            # Unless told otherwise, mlx-vlm lets a checkpoint's own code run.
            processor = load_processor(folder, add_detokenizer=False, trust_remote_code=settings.trust_remote_code)
            if image_processor := load_image_processor(folder, trust_remote_code=settings.trust_remote_code):
                processor.image_processor = image_processor
    except Exception as error:  # Processors raise whatever they like.
        raise InputError(f"model.name: no image processor loads from {settings.name}: {cause_of(error)}") from error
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
