"""A decoder with a scalar head, which scores a whole conversation at its last token."""

from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.tuner.utils import load_adapters

from engine.core.control import Control
from engine.core.errors import InputError, RewardError
from engine.core.events import Progress
from engine.core.records import Message
from engine.data.rows.messages import text_of
from engine.host.internals import text_model_classes
from engine.models.load import model_folder, naming, settings_for
from engine.models.passes.attention import custom_attention
from engine.models.passes.output_head import hidden_states
from engine.models.passes.shared_prompt import padded
from engine.models.text.backend import TextBackend
from engine.models.weights.names import language_side
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.sequences import scored_tokens

SCORE_HEAD_FILE = "score_head.safetensors"


def last_hidden(network: nn.Module, rows: list[list[int]]) -> mx.array:
    with custom_attention(), hidden_states(network) as states:
        network(padded(rows))
    return states[-1][mx.arange(len(rows)), mx.array([len(row) - 1 for row in rows])].astype(mx.float32)


class RewardModel:
    """In Hugging Face's sequence-classification layout, or as the `reward` method exports one."""

    def __init__(self, settings: Settings, control: Control) -> None:
        with naming("reward_model"):
            own = settings_for(settings, "reward_model")
            folder = model_folder(own, control)
            control.emit(Progress("loading the reward model"))
            head: dict[str, mx.array] = {}
            classes = partial(_headless, head=head)
            self.network, self._config = TextBackend.load_network(folder, own.model, get_model_classes=classes)
            if own.model.adapter:
                load_adapters(self.network, own.model.adapter)
            self._head = _score_head(head, Path(own.model.adapter or folder), settings.reward_model or "")
            # Its own template, whatever the policy's prompts go through.
            data = own.data.model_copy(update={"chat_template": True, "template_options": None})
            self._chat = Chat(folder, self._config, own if own.model.adapter else own.model_copy(update={"data": data}))
        self.network.eval()
        mx.eval(self.network.parameters(), self._head)

    def as_text(self, turns: list[Message]) -> list[Message]:
        """So that an environment's replies cannot forge a turn."""
        return [
            each | {"content": self._chat.as_text(each["content"])} if each["role"] != "assistant" else each
            for each in turns
        ]

    def score(self, conversations: list[list[Message]], tools: list[dict[str, Any]], most_tokens: int) -> list[float]:
        """Images are left out. A pass holds up to `most_tokens`."""
        in_words = [[turn | {"content": text_of(turn["content"])} for turn in turns] for turns in conversations]
        rows = [scored_tokens(self._chat, self._config, turns, tools) for turns in in_words]
        at_once = max(1, most_tokens // max(map(len, rows)))
        scores: list[float] = []
        for start in range(0, len(rows), at_once):
            scores += map(float, self.score_tokens(rows[start : start + at_once]))
        if not all(abs(score) < float("inf") for score in scores):
            raise RewardError("The reward model's score is not finite. Set model.dtype to bfloat16 or float32.")
        return scores

    def score_tokens(self, rows: list[list[int]]) -> mx.array:
        last_BD = last_hidden(self.network, rows)
        scores_B = last_BD @ self._head["weight"][0].astype(mx.float32) + self._head.get("bias", mx.zeros(1))
        mx.eval(scores_B)
        return scores_B


def _headless(config: dict[str, Any], head: dict[str, mx.array]) -> tuple[type[nn.Module], type]:
    """mlx-lm's classes for the config, less the output head. The `score` head's weights go to `head`."""
    model_class, arguments = text_model_classes(config)

    class Headless(model_class):  # type: ignore[valid-type, misc]
        def __init__(self, given: Any) -> None:
            super().__init__(given)
            if "lm_head" in language_side(self):
                language_side(self).lm_head = nn.Identity()

        def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
            head.update({name.removeprefix("score."): weights[name] for name in weights if name.startswith("score.")})
            prefix = "transformer." if config["model_type"] == "gpt2" else ""
            rest = {name.removeprefix(prefix): weights[name] for name in weights if not name.startswith("score.")}
            rest = super().sanitize(rest) if hasattr(model_class, "sanitize") else rest
            return {name: weight for name, weight in rest.items() if "lm_head." not in name}

    return Headless, arguments


def _score_head(stored: dict[str, mx.array], folder: Path, name: str) -> dict[str, mx.array]:
    head = mx.load(str(folder / SCORE_HEAD_FILE)) if (folder / SCORE_HEAD_FILE).is_file() else stored
    assert isinstance(head, dict)
    if "weight" not in head:
        raise InputError(
            f"method.reward_model: {name} has no `score` head, so it is not a reward model. "
            "Give a sequence-classification model, or train one with the method `reward`."
        )
    if head["weight"].shape[0] != 1 or "scales" in head:
        raise InputError(f"method.reward_model: the `score` head of {name} must be one output that is not quantised.")
    return head
