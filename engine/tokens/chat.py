"""Between text and tokens: the chat template, the tokens that end a turn, and decoding."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_tokenizer
from PIL import Image

from engine.core.errors import InputError
from engine.core.records import Message, RawPrompt, as_turns
from engine.data.rows.turns import CONTINUED, reply_text
from engine.host.internals import template_renderer, templates_dated
from engine.settings import Settings
from engine.tokens.prompt import Prompt
from engine.tokens.template_traits import TemplateTraits, ThinkTags
from engine.tokens.transcript import Transcript

Tools = Sequence[dict[str, Any]]
# In UTF-8, and so in tokens of one byte each.
_LONGEST_CHARACTER = 4
# Where a text is tokenised in two parts. Letters and digits pass through a template unchanged.
CUT = "qZx9cutxZq"
_QUESTION, _REPLY = {"role": "user", "content": "Hello."}, {"role": "assistant", "content": "That is all."}


class Chat:
    def __init__(self, folder: Path, config: dict[str, Any], settings: Settings) -> None:
        self._tokenizer = self._load_tokenizer(folder, config, settings)
        self.has_turns = self._uses_template(settings)
        self._options = settings.data.template_options or {}
        self._date = settings.data.date
        self.tags = ThinkTags(self._tokenizer.think_start or "<think>", self._tokenizer.think_end or "</think>")
        self.traits = TemplateTraits(self._apply_with_options, self._template_source() if self.has_turns else "")
        self._special = {token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}
        self._alone: dict[int, str] = {}
        self.image_tokens: set[int] = set()
        # Some configs forget to list the special token that the template closes a reply with.
        closing = self._tokenizer.encode(self._around(_REPLY)[1].strip(), add_special_tokens=False)[:1]
        self._end_of_turn = self._special.intersection(closing)
        self.end_tokens: set[int] = set(self._tokenizer.eos_token_ids) | self._end_of_turn

    def encode(self, prompt: RawPrompt, images: Sequence[Image.Image] = (), tools: Tools = ()) -> Prompt:
        """Raises ValueError if the template or the processor cannot take the prompt whole."""
        return self._encode_prompt(self._prompt_text(as_turns(prompt), len(images), tools), images)

    def encode_whole(self, turns: list[Message], tools: Tools = ()) -> list[int]:
        if self._is_continued(turns[:-1], 0):
            prompt, reply = self.encode_exchange(turns, (), tools)
            return prompt.token_ids + reply
        return self._tokens(self._render(self._without_end_tokens(turns), add_generation_prompt=False, tools=tools))

    def encode_exchange(
        self, turns: list[Message], images: Sequence[Image.Image] = (), tools: Tools = ()
    ) -> tuple[Prompt, list[int]]:
        """What the model reads, and the last turn as it would write it: through its end token, and nothing after."""
        asked, reply = self._exchange_texts(turns, len(images), tools)
        return self._encode_prompt(asked, images), self._reply_tokens(asked, reply)

    def encode_reply(self, turns: list[Message], images: int = 0, tools: Tools = ()) -> list[int]:
        return self._reply_tokens(*self._exchange_texts(turns, images, tools))

    def reply_spans(
        self, turns: list[Message], token_ids: list[int], images: int = 0, tools: Tools = ()
    ) -> dict[int, slice]:
        """By message, the tokens of each reply in a prompt: from where the model would begin it, through its close."""
        if self._is_continued(turns, images):
            turns = turns[:-1]
        if not any(turn["role"] == "assistant" for turn in turns[1:]):
            return {}
        texts = zip(token_ids, self.token_texts(token_ids), strict=True)
        pieces = ["" if token in self.image_tokens else text for token, text in texts]
        ends, spans = list(accumulate(map(len, pieces))), {}
        for index, place in self._transcript(turns, images, tools).replies_in("".join(pieces)).items():
            first = bisect_right(ends, place.start)
            while first and not pieces[first - 1] and token_ids[first - 1] not in self.image_tokens:
                first -= 1  # The bytes that begin a character.
            last = bisect_left(ends, place.text_end)
            after = range(max(first, last + 1), bisect_right(ends, place.limit))
            closers = (at for kind in (self.end_tokens, self._special) for at in after if token_ids[at] in kind)
            spans[index] = slice(first, next(closers, last) + 1)
        return spans

    def encode_text(self, text: str) -> list[int]:
        """A document, with no template, and with an end token."""
        text = text.rstrip() if text.rstrip().endswith(self._end_texts) else text
        return self._ended(self._tokens(text, has_markers=False))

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
            return self._apply_with_options([_QUESTION], add_generation_prompt=True, **options)

        if not self.has_turns:
            return None
        try:
            on, off = prompt(enable_thinking=True), prompt(enable_thinking=False)
            return None if on == off else prompt() != off
        except Exception:  # A template may refuse a prompt this bare, and raises whatever it likes.
            return None

    def render(self, turns: list[Message], opens_reply: bool) -> str:
        return self._render(turns, opens_reply)

    @property
    def tokenizer(self) -> TokenizerWrapper:
        return self._tokenizer

    @cached_property
    def control_texts(self) -> dict[str, int]:
        """The added tokens that mean something to a template, by their text."""
        added = self._tokenizer.added_tokens_decoder.items()
        return {each.content: token for token, each in added if each.special or re.match(r"[<\[]..", each.content)}

    def as_text(self, text: str) -> str:
        """Someone else's text, marked so that no control token can come of it when it is tokenised."""
        return self._control_starts.sub(lambda first: first[0] + CUT, text)

    def tokens_going_on(self, text: str) -> list[int]:
        """Of text in the middle of a sequence, where a tokenizer adds no leading space."""
        anchor, tokens = "".join(self._end_texts[:1]), []
        for piece in text.split(CUT):
            tokens += self._tokenizer.encode(anchor + piece, add_special_tokens=False)[bool(anchor) :]
        return tokens

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        return re.compile("(?=" + "|".join(map(re.escape, self.control_texts or ["\0"])) + ").", re.DOTALL)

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
        has_markers = (self.has_turns if has_markers is None else has_markers) or bool(bos and text.startswith(bos))
        first, *others = text.split(CUT)
        later = [token for piece in others for token in self.tokens_going_on(piece)]
        return [*self._tokenizer.encode(first, add_special_tokens=not has_markers), *later]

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

    def _uses_template(self, settings: Settings) -> bool:
        return bool(settings.data.chat_template and self._tokenizer.has_chat_template)

    def _encode_prompt(self, text: str, images: Sequence[Image.Image]) -> Prompt:
        if images:
            raise ValueError("it has an image, which a text model cannot be shown")
        return Prompt(self._tokens(text), self._opened_tag(text))

    def _prompt_text(self, turns: list[Message], images: int, tools: Tools) -> str:
        if not self._is_continued(turns, images):
            return self._transcript(turns, images, tools).prompt()
        *earlier, last = turns
        if last["role"] == "assistant":
            asked = self._transcript(earlier, images, tools).prompt()
            return "".join(self.tags.joined(asked, last["content"], is_whole=False))
        if earlier and not last.get(CONTINUED):
            raise ValueError("its prompt already holds the chat template, so a system prompt has no place in it")
        return self._bos + "\n\n".join(turn["content"] for turn in turns).removeprefix(self._bos)

    def _exchange_texts(self, turns: list[Message], images: int, tools: Tools) -> tuple[str, str]:
        asked = self._prompt_text(turns[:-1], images, tools)
        if not self.has_turns:
            return asked, reply_text(turns[-1])
        if self._is_continued(turns[:-1], images):
            closing = "".join(self._text([token]) for token in self._end_of_turn)
            return self.tags.joined(asked, reply_text(self._without_end_tokens(turns)[-1]) + closing)
        return self.tags.joined(asked, self._transcript(turns, images, tools).last_reply(asked))

    def _reply_tokens(self, asked: str, reply: str) -> list[int]:
        before, together = (self._tokenizer.encode(text, add_special_tokens=False) for text in (asked, asked + reply))
        # Alone, a reply may be tokenised as the start of a text is. With its prompt, a token may span the two.
        if together[: len(before)] == before:
            tokens = together[len(before) :]
        else:
            tokens = self._tokenizer.encode(reply, add_special_tokens=False)
        last_end = max((index for index, token in enumerate(tokens) if token in self.end_tokens), default=len(tokens))
        return self._ended(tokens[: last_end + 1])

    def _transcript(self, turns: list[Message], images: int, tools: Tools) -> Transcript:
        return Transcript(self._without_end_tokens(turns), partial(self._render, images=images, tools=tools), self.tags)

    def _is_continued(self, turns: list[Message], images: int) -> bool:
        """Whether the reply goes on from the last message's text: a prefill, or text that has its template already."""
        if turns[-1].get(CONTINUED):
            return True
        if images or not self.has_turns or [turn["role"] for turn in turns] not in (["user"], ["system", "user"]):
            return False
        text, (opening, asking) = turns[-1]["content"].strip(), self._template_markers
        text = text.removesuffix(self.tags.block_ending(text)).rstrip()
        return bool(text.removeprefix(self._bos).startswith(opening) or text.endswith(asking))

    @cached_property
    def _template_markers(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Any special token that the template begins with, and any text by which it asks for a reply."""
        before, after = self._asking
        first = self._tokenizer.encode(before.removeprefix(self._bos), add_special_tokens=False)
        asking = after.removesuffix(self.tags.block_ending(after)).strip()
        opening = tuple(self._text([token]) for token in self._special.intersection(first[:1]))
        return opening, (asking,) if len(asking) > 2 else ()

    @cached_property
    def _bos(self) -> str:
        """The token that the template begins a text with. Some tokenizers give that name to what opens every turn."""
        (before, after), bos = self._asking, self._tokenizer.bos_token or ""
        return bos if before.startswith(bos) and bos not in after else ""

    @cached_property
    def _asking(self) -> tuple[str, str]:
        return self._around(_QUESTION)

    def _around(self, turn: Message) -> tuple[str, str]:
        """What the template writes before and after the trial's question or its reply."""
        try:
            text = self._render([_QUESTION, _REPLY] if turn is _REPLY else [turn], turn is not _REPLY)
        except InputError:
            return "", ""
        before, _, after = text.partition(turn["content"])
        return before, after

    @cached_property
    def _end_texts(self) -> tuple[str, ...]:
        return tuple(self._text([token]) for token in self.end_tokens & self._special)

    def _without_end_tokens(self, turns: list[Message]) -> list[Message]:
        """The template closes each reply, so one that the data has closed would end twice."""

        def opened(turn: Message) -> Message:
            text = turn["content"].rstrip()
            end = next(filter(text.endswith, self._end_texts), None)
            return turn | {"content": text.removesuffix(end)} if end else turn

        return [opened(turn) if self.has_turns and turn["role"] == "assistant" else turn for turn in turns]

    def _opened_tag(self, text: str) -> str:
        return self.tags.opened_by(text) if self.has_turns else ""

    def _apply_with_options(self, turns: list[Message], images: int = 0, **options: Any) -> str:
        with templates_dated(self._date):
            return self._apply_template(turns, images, **self._options | options)

    def _apply_template(self, turns: list[Message], images: int, **options: Any) -> str:
        if "enable_thinking" in options:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **options))
        return str(template_renderer(self._tokenizer)(turns, **options))

    def _template_source(self) -> str:
        return str(self._tokenizer.chat_template)

    def _render(self, turns: list[Message], add_generation_prompt: bool, images: int = 0, tools: Tools = ()) -> str:
        turns, options = self.traits.fitted(turns, list(tools))
        if not self.has_turns:
            return "\n\n".join(turn["content"] for turn in turns)
        try:
            return self._apply_with_options(turns, images, add_generation_prompt=add_generation_prompt, **options)
        except Exception as error:  # A template raises whatever it likes.
            roles = ", ".join(turn["role"] for turn in turns)
            raise InputError(
                f"The model's chat template refused a prompt with the turns {roles}: {error}. "
                "Check the data's roles, data.system and data.template_options."
            ) from error
