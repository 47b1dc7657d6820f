"""From messages and images to tokens and pixels, through the model's own template and processor."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import NaiveStreamingDetokenizer, TokenizerWrapper
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs, resolve_eos_token_ids, should_add_special_tokens
from PIL import Image

from engine.core.errors import InputError
from engine.core.records import Message, as_turns
from engine.host.quiet import silenced
from engine.models.vision.processor import load_vision_processor, splitting
from engine.settings import Settings
from engine.tokens.chat import CUT, Chat
from engine.tokens.prompt import Prompt

_MEDIA_TOKEN_KEY = re.compile(r"(image|img|video|vision|audio|boi|eoi)\w*_token_(id|index)")
_PROBE_TEXT = "12+34="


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
