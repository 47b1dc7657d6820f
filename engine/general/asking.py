"""Puts general prompts to a model, with nothing of its task: no system prompt, instruction, tools or stop texts."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from engine.core.records import RawPrompt
from engine.methods.base import Sampling
from engine.models.policy import Policy
from engine.models.weights.names import context_length
from engine.sampling.decoding import Sample, decode
from engine.tokens.prompt import Prompt

# With one date for every run, the base's replies can be used again.
_PLAIN_DATA = {"chat_template": True, "template_options": {"enable_thinking": False}, "date": "2025-01-01"}
# A model with no chat template continues this, and may go on to ask a question of its own.
_FRAME, _NEXT_QUESTION = "Q: {}\nA:", "\nQ:"


class Reply(NamedTuple):
    token_ids: list[int]
    is_cut: bool


class Asker:
    """It serves the policy and its base alike, since the two have one tokenizer."""

    def __init__(self, policy: Policy) -> None:
        settings = policy.settings.model_copy(update={"data": policy.settings.data.model_copy(update=_PLAIN_DATA)})
        self._chat = chat = policy.backend.load_chat(policy.folder, policy.network, policy.config, settings)
        self._context = context_length(policy.config)
        # A run that does without the template does not know the token that ends a turn.
        self._stop = tuple(chat.as_seen([token]) for token in sorted(chat.end_tokens - policy.chat.end_tokens))
        self._stop += () if chat.has_turns else (_NEXT_QUESTION,)

    def question(self, text: str, room: int) -> Prompt | None:
        return self.encode(text if self._chat.has_turns else _FRAME.format(text), room)

    def encode(self, asked: RawPrompt, room: int) -> Prompt | None:
        """None if the tokenizer cannot spell it, or if the context has not that much room left for a reply."""
        try:
            prompt = self._chat.encode(asked)
        except Exception:  # A tokenizer with no token for the unknown raises whatever it likes.
            return None
        text = asked if isinstance(asked, str) else asked[-1]["content"]
        is_spelled = _letters(text) in _letters(self._chat.as_seen(prompt.token_ids))
        return prompt if prompt and is_spelled and self._room_after(prompt, room) == room else None

    def write(
        self, model: Policy, prompts: list[Prompt], limit: int, poll: Callable[[], None], thinking_limit: int = 0
    ) -> list[Reply]:
        """Greedily. A reply that is cut after it began to reason is written again, up to the `thinking_limit`."""
        samples = [Sample((), limit=self._room_after(prompt, limit)) for prompt in prompts]
        decode(model, prompts, samples, Sampling(0.0, limit, stop=self._stop), poll, poll)
        replies = [Reply(sample.token_ids, sample.finish == "length") for sample in samples]
        by_prompt = dict(zip(prompts, replies, strict=True))
        thinking = [prompt for prompt, reply in by_prompt.items() if reply.is_cut and self._reasons(prompt, reply)]
        if thinking and thinking_limit > limit:
            by_prompt |= zip(thinking, self.write(model, thinking, thinking_limit, poll), strict=True)
        return list(by_prompt.values())

    def text(self, prompt: Prompt, reply: Reply) -> str:
        return self._chat.decode(prompt, reply.token_ids).removesuffix(_NEXT_QUESTION).strip()

    def answer(self, prompt: Prompt, reply: Reply) -> str:
        """What follows any reasoning."""
        tags = self._chat.tags
        return self.text(prompt, reply).rpartition(tags.end)[2].partition(tags.start)[0].strip()

    def _reasons(self, prompt: Prompt, reply: Reply) -> bool:
        return self._chat.tags.start in self.text(prompt, reply)

    def _room_after(self, prompt: Prompt, limit: int) -> int:
        return min(limit, self._context - len(prompt)) if self._context else limit


def _letters(text: str) -> str:
    """Tokenizers may change spaces, case and the form of punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))
