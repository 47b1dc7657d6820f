"""Environments, and a tiny model that can be told what to write."""

import json
import string
from contextlib import closing, contextmanager
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.doctor.random_models import random_text_network, write_character_tokenizer, write_network
from engine.sampling import decoding
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from tests.builders.templates import HABITS
from tests.builders.text import ARCHITECTURES, FIXTURES, SMALL, write_project

# Any model can play it, since `respond` answers whatever is written.
ECHO = """
import random

class Echo:
    def reset(self, **row):
        self.left, self.heard = random.randint(1, 3), ""
        return f" {self.left}?"

    def respond(self, message):
        self.left, self.heard = self.left - 1, self.heard + message
        return "ab" * random.randint(1, 4) if self.left >= 0 else None

    def get_reward(self):
        return sum(map(self.heard.count, "aeiou")) + len(self.heard) / 10
"""
# A random model seldom writes its end token, so its turns end at these.
STOPS = ["a", "e", "i", "o", "u", "1", "2", "3", "4", "5", "6", " ", "."]
ADD = '''
def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_model_with_habit(folder, habit="drops_roles", architecture="llama"):
    """Its vocabulary has every printable character, so it can write JSON."""
    ends, others = HABITS[habit]
    special = list(dict.fromkeys(["<unk>", "<s>", "</s>", *ends, *others]))
    vocabulary = {token: index for index, token in enumerate([*special, *string.printable])}
    config = {"model_type": architecture, **SMALL, **ARCHITECTURES[architecture], "vocab_size": len(vocabulary)}
    config["eos_token_id"] = [vocabulary[end] for end in ends]
    folder.mkdir(exist_ok=True)
    write_network(folder, random_text_network(config), config)
    template = (FIXTURES / "templates" / f"{habit}.jinja").read_text()
    write_character_tokenizer(folder, vocabulary, special, {"chat_template": template, "eos_token": ends[0]}, True)
    return folder


def write_episodes(folder, model, code=ECHO, changes=None, **options):
    """A user's folder with `world.py`. The path of its TOML is returned."""
    folder.mkdir(exist_ok=True)
    (folder / "world.py").write_text(code)
    base = {
        "environment.file": "world.py",
        "method.beta": 0.0,
        "method.max_completion_length": 400,
        "data.max_prompt_length": 2000,
    }
    base |= (
        {"environment.name": "Echo", "method.stop": STOPS, "method.max_completion_length": 60} if code is ECHO else {}
    )
    return write_project(folder, model, base | (changes or {}), **options)


@contextmanager
def episode_trainer(folder, model, code=ECHO, changes=None, **options):
    settings = load_settings(write_episodes(folder, model, code, changes, **options))
    with closing(build_trainer(settings, Control())) as trainer:
        yield trainer


def script(monkeypatch, chat, text_of):
    """The model writes `text_of(sample, turn)` and then ends its turn. Its log-probabilities stay its own."""

    def stream(*key):
        sample, turn, *_ = *key[4 if key[1] == "sample" else 3 :], 0
        tokens = chat.tokens_going_on(text_of(sample, turn))
        tokens += [] if tokens and tokens[-1] in chat.end_tokens else [chat.tokenizer.eos_token_id]
        return SimpleNamespace(random=lambda shape, kind: np.resize(np.repeat(tokens, 2), shape).astype(kind))

    def draw(logits, temperature, told, *filters):
        tokens, logprobs = told[:, 0].astype(mx.int32), logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        return tokens, mx.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0], mx.ones(len(tokens))

    monkeypatch.setattr(decoding, "stream", stream)
    monkeypatch.setattr(decoding, "_draw_compiled", draw)


def in_turn(*texts):
    """For `script`: every sample writes these, and then the last one again."""
    return lambda sample, turn: texts[min(turn, len(texts) - 1)]
