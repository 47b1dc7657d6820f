"""Trains the guessing game's student: `python -m engine.tasks.guesser FOLDER`.

A tiny word model reads games whose player guesses at random, gives up, and is told the number. So it learns to take its
turn, and to foresee that number from the answers. Its own guesses heed no answer: that is left to the rewards.
"""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.optimizers import Adam, cosine_decay
from mlx_lm.models import llama
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from engine.core.randomness import stream
from engine.host.device import prepare_device
from engine.models.passes.shared_prompt import padded
from engine.tasks import student

HIGHEST, TURNS = 15, 4
QUESTION = f"Guess my number, from 1 to {HIGHEST}."
SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<assistant>"]
PHRASES = [QUESTION, "higher", "lower", "what?", "It was "]
NUMBERS = [str(number) for number in range(1, HIGHEST + 1)]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *PHRASES, *NUMBERS])}
FIRST_NUMBER = VOCABULARY["1"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONFIG = student.CONFIG | {"intermediate_size": 128, "vocab_size": len(VOCABULARY)}
BATCH_SIZE, STEPS = 32, 400


def build_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join([*map(re.escape, PHRASES), r"\d+"])), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def blind_game(random: np.random.Generator) -> tuple[str, list[np.ndarray]]:
    """Its text, and the chances to teach for each number in it: even for a guess, and by the answers for the secret."""
    secret, text, chances = random.integers(HIGHEST) + 1, f"<user>{QUESTION}</s>", []
    numbers, is_possible = np.arange(1, HIGHEST + 1), np.ones(HIGHEST, bool)
    for guess in random.choice(numbers[numbers != secret], random.integers(1, TURNS)):
        text += f"<assistant>{guess}</s><user>{'higher' if secret > guess else 'lower'}</s>"
        chances.append(np.full(HIGHEST, 1 / HIGHEST))
        is_possible &= numbers > guess if secret > guess else numbers < guess
    return f"{text}<user>It was {secret}</s>", [*chances, is_possible / is_possible.sum()]


def lesson(tokenizer: Tokenizer, random: np.random.Generator) -> tuple[mx.array, mx.array]:
    """Tokens (B, T) and their targets (B, T, V). A number's is its chances, which teach with less noise than a draw."""
    texts, chances = zip(*(blind_game(random) for _ in range(BATCH_SIZE)), strict=True)
    tokens = np.array(padded([tokenizer.encode(text).ids for text in texts]))
    inputs, following = tokens[:, :-1], tokens[:, 1:]
    targets = np.zeros((*inputs.shape, len(VOCABULARY)), np.float32)
    targets[following >= FIRST_NUMBER, FIRST_NUMBER:] = np.concatenate(chances)
    targets[inputs >= FIRST_NUMBER, VOCABULARY["</s>"]] = 1
    return mx.array(inputs), mx.array(targets)


def in_order(weight_VD: mx.array) -> mx.array:
    """With each number's row made like its neighbours'. Finding their order takes a model long."""
    places = mx.arange(HIGHEST)
    nearness = mx.exp(-((places[:, None] - places) ** 2) / 8)
    blurred = nearness @ weight_VD[FIRST_NUMBER:] / mx.linalg.norm(nearness, axis=1, keepdims=True)
    return mx.concatenate([weight_VD[:FIRST_NUMBER], blurred])


def train_guesser(folder: Path, seed: int) -> float:
    """Write the student to `folder`, and give its last loss."""
    prepare_device()
    tokenizer, random = build_tokenizer(), stream(seed, "guesser")
    mx.random.seed(seed)
    network = llama.Model(llama.ModelArgs.from_dict(CONFIG))
    for layer in (network.model.embed_tokens, network.lm_head):
        layer.weight = in_order(layer.weight)
    optimizer = Adam(cosine_decay(2e-3, STEPS), bias_correction=True)

    def mean_loss(inputs: mx.array, targets: mx.array) -> mx.array:
        log_probabilities: mx.array = nn.log_softmax(network(inputs))
        return -(log_probabilities * targets).sum() / targets.sum()

    for _ in range(STEPS):
        loss, gradient = nn.value_and_grad(network, mean_loss)(*lesson(tokenizer, random))
        optimizer.update(network, gradient)
        mx.eval(network.parameters(), optimizer.state)
    student.save(network, tokenizer, folder, CONFIG, chat_template=TEMPLATE)
    return float(loss)


if __name__ == "__main__":
    student.main(train_guesser, __doc__, seed=0)
