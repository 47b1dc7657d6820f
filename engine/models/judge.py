"""A model that answers yes or no, and the functions by which a worker serves one."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from engine.core.control import Control
from engine.core.errors import InputError, RewardError
from engine.core.prefixes import common_length
from engine.models.load import load_policy
from engine.models.passes.shared_prompt import Cache
from engine.models.weights.names import context_length
from engine.settings import ModelSettings, Settings
from engine.settings.loading import validate

# The most that one call of the network reads, which bounds its memory.
_TOKENS_AT_ONCE = 512
_LEAST_SHARE = 0.5
# Any fixed day: a template that prints today's would change the scores overnight.
_DATE = "2025-01-01"


def judge_settings(model: ModelSettings) -> Settings:
    """It is asked through its own template, whatever the policy's prompts go through."""
    data = {"source": "none", "date": _DATE, "template_options": {"enable_thinking": False}}
    return validate({"model": model.model_dump(), "data": data, "method": {"name": "sft"}})


class Judge:
    """Each question is read by itself, so its score cannot depend on which others were asked, or already known."""

    def __init__(self, model: ModelSettings, control: Control) -> None:
        self.policy = policy = load_policy(judge_settings(model), control, trains=False)
        if policy.backend.library != "mlx-lm":
            raise InputError(f"`model`: mlx-lm does not load {model.name}. Choose a text model, or serve it at a `url`")
        self._chat, self._most_tokens = policy.chat, context_length(policy.config) or math.inf
        self.yes, self.no = self._answer_tokens()
        # For each leading part of the last question: the tokens up to its end, and their cache.
        self._kept: list[tuple[list[int], Cache]] = []

    def tokens(self, text: str) -> list[int]:
        prompt = self._chat.encode(self._chat.as_text(text) + ("" if self._chat.has_turns else "\nAnswer:"))
        # Some templates open a block of reasoning whatever they are told.
        return prompt.token_ids + (self._chat.tokens_going_on(f"\n{self._chat.tags.end}\n\n") if prompt.opened else [])

    def verdict(self, parts: Sequence[str]) -> dict[str, Any]:
        """What a question has in common with the one before, in whole parts, is not read again."""
        tokens = self.tokens("".join(parts))
        if len(tokens) > self._most_tokens:
            return {"score": None, "reason": f"It has {len(tokens)} tokens, and the judge reads {self._most_tokens}."}
        logits_V = self._last_logits(tokens, parts).astype(mx.float32)
        yes, no = (mx.logsumexp(logits_V[mx.array(each)]) for each in (self.yes, self.no))
        score, share = float(mx.sigmoid(yes - no)), float(mx.exp(mx.logaddexp(yes, no) - mx.logsumexp(logits_V)))
        if not math.isfinite(score + share):
            raise RewardError("the judge's score is not finite. Set model.dtype to bfloat16 or float32")
        doubt = f"The judge was only {share:.0%} likely to begin with yes or no."
        return {"score": score, "reason": doubt if share < _LEAST_SHARE else ""}

    def _last_logits(self, tokens: list[int], parts: Sequence[str]) -> mx.array:
        network, head = self.policy.network, self.policy.backend.output_head
        with head.bypassed():
            if self.policy.fast_paths.prompt_sharing:
                cache, start = self._prefix(tokens, parts)
                hidden_1TD = self._read(tokens[start:], cache)
            else:
                hidden_1TD = network(mx.array([tokens]))
        return head(hidden_1TD[:, -1:])[0, 0]

    def _prefix(self, tokens: list[int], parts: Sequence[str]) -> tuple[Cache, int]:
        """A cache of all but the last part, and how many tokens it holds."""
        cache, start = make_prompt_cache(self.policy.network), 0
        for index in range(len(parts) - 1):
            alone = self.tokens("".join(parts[: index + 1]))
            end = max(start, common_length(alone, tokens[:-1]))
            if index >= len(self._kept) or self._kept[index][0] != tokens[:end]:
                if end > start:
                    self._read(tokens[start:end], cache)
                self._kept[index:] = [(tokens[:end], cache)]
            cache, start = copy.deepcopy(self._kept[index][1]), end
        return cache, start

    def _read(self, tokens: list[int], cache: Cache) -> mx.array:
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            hidden_1TD: mx.array = self.policy.network(mx.array([tokens[start : start + _TOKENS_AT_ONCE]]), cache=cache)
            mx.eval([layer.state for layer in cache])
        return hidden_1TD

    def _answer_tokens(self) -> tuple[list[int], list[int]]:
        """Each spelling that is one token. Where a word has none, the first tokens of both."""

        def beginnings(word: str) -> dict[int, str]:
            spellings = [space + each for each in (word, word.title(), word.upper()) for space in ("", " ")]
            firsts = {token for each in spellings for token in self._chat.tokens_going_on(each)[:1]}
            texts = {token: self._chat.token_texts([token])[0].strip().lower() for token in firsts}
            return {token: text for token, text in texts.items() if text and word.startswith(text)}

        found = {word: beginnings(word) for word in ("yes", "no")}
        whole = [sorted(token for token, text in each.items() if text == word) for word, each in found.items()]
        yes, no = whole if all(whole) else map(sorted, found.values())
        if not (yes and no):
            raise InputError("`model`: its tokenizer cannot write yes and no. Choose an instruction-tuned model")
        return yes, no


# The one that this worker serves.
_LOADED: list[Judge] = []


def load(model: dict[str, Any], control: Control) -> str:
    """The folder that it was read from."""
    _LOADED[:] = [Judge(ModelSettings(**model), control)]
    return str(_LOADED[0].policy.folder)


def verdict(parts: list[str], control: Control) -> dict[str, Any]:
    return _LOADED[0].verdict(parts)
