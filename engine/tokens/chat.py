"""Between text and tokens: the chat template, the tokens that end a turn, and decoding."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_tokenizer
from PIL import Image

from engine.core.errors import InputError
from engine.core.records import Message, RawPrompt, as_turns
from engine.data.turns import reply_text, with_tools_as_text
from engine.host.internals import template_renderer, templates_dated
from engine.settings import Settings
from engine.tokens.prompt import Prompt

Tools = Sequence[dict[str, Any]]
# In UTF-8, and so in tokens of one byte each.
_LONGEST_CHARACTER = 4


class Chat:
    def __init__(self, folder: Path, config: dict[str, Any], settings: Settings) -> None:
        self._tokenizer = self._load_tokenizer(folder, config, settings)
        self._templated = settings.data.chat_template and self._tokenizer.has_chat_template
        self._options = settings.data.template_options or {}
        self._lets_mlx_lm_decide = settings.data.thinking == "mlx-lm"
        self._date = settings.data.date
        self._alone: dict[int, str] = {}
        self.image_tokens: set[int] = set()
        self.end_tokens: set[int] = set(self._tokenizer.eos_token_ids) | self._end_of_turn()

    def encode(self, prompt: RawPrompt, images: Sequence[Image.Image] = (), tools: Tools = ()) -> Prompt:
        if images:
            raise ValueError("it has an image, which a text model cannot be shown")
        text = self._render(as_turns(prompt), add_generation_prompt=True, tools=tools)
        return Prompt(self._tokens(text), self._opened_tag(text))

    def encode_whole(self, turns: list[Message], tools: Tools = ()) -> list[int]:
        return self._tokens(self._render(turns, add_generation_prompt=False, tools=tools))

    def encode_text(self, text: str) -> list[int]:
        """A document, with no template, and with an end token."""
        return self._ended(self._tokens(text, has_markers=False))

    def encode_reply(self, turns: list[Message], images: int = 0, tools: Tools = ()) -> list[int]:
        """The last turn as the model would write it: up to and including its end token, and nothing after."""
        asked = self._render(turns[:-1], add_generation_prompt=True, images=images, tools=tools)
        whole = self._render(turns, add_generation_prompt=False, images=images, tools=tools)
        if not (self._templated and whole.startswith(asked)):
            # Some templates drop from a finished turn the reasoning tag that they open for a new one.
            whole = asked + reply_text(turns[-1]).removeprefix(self._opened_tag(asked))
        before, together = (self._tokenizer.encode(text, add_special_tokens=False) for text in (asked, whole))
        # Alone, a reply may be tokenised as the start of a text is. With its prompt, a token may span the two.
        if together[: len(before)] == before:
            reply = together[len(before) :]
        else:
            reply = self._tokenizer.encode(whole[len(asked) :], add_special_tokens=False)
        last_end = max((index for index, token in enumerate(reply) if token in self.end_tokens), default=len(reply))
        return self._ended(reply[: last_end + 1])

    def pieces(self, token_ids: list[int]) -> list[str]:
        """The text that each token adds. Tokens that only begin a character add none."""
        pieces, anchor, start = [], 0, 0
        for end in range(1, len(token_ids) + 1):
            # A token's leading space can depend on whether one comes before it.
            known, text = (self._text(token_ids[anchor:stop]) for stop in (start, end))
            is_partial = text.endswith("\ufffd") and end - start < _LONGEST_CHARACTER and end < len(token_ids)
            pieces.append("" if is_partial else text[len(known) :])
            anchor, start = (anchor, start) if is_partial else (start, end)
        return pieces

    def token_texts(self, token_ids: list[int]) -> list[str]:
        """As `pieces`, but quickly where each token reads the same alone, as most do."""
        self._alone |= {token: self._text([token]) for token in set(token_ids) - self._alone.keys()}
        alone = [self._alone[token] for token in token_ids]
        return alone if "".join(alone) == self._text(token_ids) else self.pieces(token_ids)

    def as_seen(self, token_ids: list[int]) -> str:
        """With every special token, and an image's slots counted instead of spelled out."""
        runs = groupby(token_ids, lambda token: token if token in self.image_tokens else None)
        parts = ((slot, list(run)) for slot, run in runs)
        return "".join(
            self._text(run) if slot is None or len(run) == 1 else f"{self._text(run[:1])}×{len(run)}"
            for slot, run in parts
        )

    def thinks(self) -> bool | None:
        """Whether prompts ask for reasoning. None if the template has no switch for it."""

        def prompt(**options: bool) -> str:
            with templates_dated(self._date):
                return self._apply_template(
                    as_turns("Hello."), 0, add_generation_prompt=True, **self._options | options
                )

        if not self._templated:
            return None
        try:
            on, off = prompt(enable_thinking=True), prompt(enable_thinking=False)
            return None if on == off else prompt() != off
        except Exception:  # A template may refuse a prompt this bare, and raises whatever it likes.
            return None

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def decode(self, prompt: Prompt, token_ids: list[int]) -> str:
        if token_ids and token_ids[-1] in self.end_tokens:
            token_ids = token_ids[:-1]
        return prompt.opened + self._text(token_ids)

    def _text(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _tokens(self, text: str, has_markers: bool | None = None) -> list[int]:
        """`has_markers` says that the text holds its own special tokens, as a template's does."""
        bos = self._tokenizer.bos_token
        has_markers = (self._templated if has_markers is None else has_markers) or bool(bos and text.startswith(bos))
        return list(self._tokenizer.encode(text, add_special_tokens=not has_markers))

    def _ended(self, tokens: list[int]) -> list[int]:
        if tokens and tokens[-1] in self.end_tokens:
            return tokens
        if not self.end_tokens:
            raise InputError("model.name: its tokenizer and config name no end token, so a response cannot end.")
        end = self._tokenizer.eos_token_id
        return [*tokens, min(self.end_tokens) if end is None else end]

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

    def _apply_template(self, turns: list[Message], images: int, **options: Any) -> str:
        if self._lets_mlx_lm_decide or "enable_thinking" in options:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **options))
        return str(template_renderer(self._tokenizer)(turns, **options))

    def _template_source(self) -> str:
        return str(self._tokenizer.chat_template)

    def _render(self, turns: list[Message], add_generation_prompt: bool, images: int = 0, tools: Tools = ()) -> str:
        options = {"add_generation_prompt": add_generation_prompt, **self._options}
        if not (self._templated and "tool_call" in self._template_source()):
            turns = with_tools_as_text(turns, list(tools))
        elif tools:
            options["tools"] = list(tools)
        if not self._templated:
            return "\n\n".join(turn["content"] for turn in turns)
        try:
            with templates_dated(self._date):
                return self._apply_template(turns, images, **options)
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
