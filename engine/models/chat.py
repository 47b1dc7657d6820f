"""Between text and tokens: the chat template, the tokens that end a turn, and decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_tokenizer
from PIL import Image

from engine.errors import InputError
from engine.records import Message, Prompt
from engine.settings import Settings


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    # A reasoning tag that the template opened for the model. Rewards see it at the start of the completion.
    opened: str


class Chat:
    def __init__(self, folder: Path, config: dict[str, Any], settings: Settings) -> None:
        self._tokenizer = self._load_tokenizer(folder, config, settings)
        self._templated = settings.data.chat_template and self._tokenizer.has_chat_template
        self._options = settings.data.template_options or {}
        self.end_tokens: set[int] = set(self._tokenizer.eos_token_ids) | self._end_of_turn()

    def encode(self, prompt: Prompt, images: Sequence[Image.Image] = ()) -> EncodedPrompt:
        if images:
            raise ValueError("it has an image, which a text model cannot be shown")
        if self._templated:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self._render(turns, add_generation_prompt=True)
        else:
            text = prompt if isinstance(prompt, str) else "\n\n".join(turn["content"] for turn in prompt)
        bos = self._tokenizer.bos_token
        has_special_tokens = self._templated or (bos and text.startswith(bos))
        token_ids = self._tokenizer.encode(text, add_special_tokens=not has_special_tokens)
        return EncodedPrompt(token_ids, self._opened_tag(text))

    def decode(self, prompt: EncodedPrompt, token_ids: list[int]) -> str:
        if token_ids and token_ids[-1] in self.end_tokens:
            token_ids = token_ids[:-1]
        return prompt.opened + str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _load_tokenizer(self, folder: Path, config: dict[str, Any], settings: Settings) -> TokenizerWrapper:
        options = {"trust_remote_code": settings.model.trust_remote_code}
        try:
            tokenizer: TokenizerWrapper = load_tokenizer(folder, options, eos_token_ids=config.get("eos_token_id"))
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: no tokenizer loads from {settings.model.name}: {error!s:.400}") from error
        return tokenizer

    def _opened_tag(self, text: str) -> str:
        tag = self._tokenizer.think_start or "<think>"
        return text[text.rindex(tag) :] if self._templated and text.rstrip().endswith(tag) else ""

    def _apply_template(self, turns: list[Message], add_generation_prompt: bool, images: int) -> str:
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt}
        return str(self._tokenizer.apply_chat_template(turns, **options, **self._options))

    def _render(self, turns: list[Message], add_generation_prompt: bool, images: int = 0) -> str:
        try:
            return self._apply_template(turns, add_generation_prompt, images)
        except Exception as error:  # A template raises whatever it likes.
            roles = ", ".join(turn["role"] for turn in turns)
            raise InputError(
                f"The model's chat template refused a prompt with the turns {roles}: {error}. "
                "Check the data's roles, data.system and data.template_options."
            ) from error

    def _end_of_turn(self) -> set[int]:
        """The special token that the template closes a reply with. Some configs forget to list it."""
        if not self._templated:
            return set()
        reply = "That is all."
        turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": reply}]
        try:
            after = self._render(turns, add_generation_prompt=False).partition(reply)[2].strip()
        except InputError:
            return set()
        special = {token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}
        return special.intersection(self._tokenizer.encode(after, add_special_tokens=False)[:1])
