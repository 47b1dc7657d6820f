"""Times each fast path on and off, on steps of a run, and keeps the verdicts for later runs on this machine."""

import json
import math
import string
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import mlx.core as mx

from engine.core.control import Control, Unshown
from engine.core.errors import InputError
from engine.core.events import Progress
from engine.core.randomness import stream
from engine.core.records import Metrics
from engine.doctor.random_models import chat_template, random_text_network, write_character_tokenizer, write_network
from engine.learners.batch import LossOutput
from engine.learners.planning import plan_passes
from engine.models.paths import PATHS, PathChoice
from engine.models.weights.precision import precision_name
from engine.settings import Settings
from engine.settings.loading import changed, validate
from engine.settings.sweeps import arms_of
from engine.tokens.micro_batch import MicroBatch
from engine.training.collect import collect, with_sequences
from engine.training.gradients import accumulate
from engine.training.step import LanguageTrainer
from engine.training.timings import Timing, keep, shape_of

# A path is quicker or slower only if it is so by this factor in every round.
_MARGIN, _ROUNDS = 1.05, 3
# Once its factors multiply to this, no more rounds are needed.
_BEYOND_DOUBT = 2
_ALL_ON = dict.fromkeys(PATHS, True)
# Two layers as wide as those of a model of 0.5B weights. More would take longer, and give the same ratios.
_STAND_IN = {
    **{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 2048},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "rms_norm_eps": 1e-5, "vocab_size": 64},
    **{"eos_token_id": 1, "dtype": "bfloat16"},
}
_SPECIAL = ["<s>", "</s>", "<unk>", "<|end|>"]
_SYSTEM_TOKENS, _QUESTION_TOKENS, _REPLY_TOKENS = 64, 192, 64


class _Rehearsal(LanguageTrainer):
    """Its steps call no reward and make no update, and every response has a gradient."""

    def timing(self, is_quicker: dict[str, bool]) -> Timing:
        return Timing(shape_of(self.policy, self.dataset.train), is_quicker)

    def seconds(self, step: int, paths: dict[str, bool], control: Control) -> float:
        policy, settings, drawn = self.policy, self._settings, self._feed.state()
        sampling = settings.method.sampling
        policy.choose(PathChoice.of(paths))
        policy.forget_readings()
        tasks = [draw.task for draw in self._draw(step, range(settings.train.batch_size), bool(sampling), control)]
        self._feed.restore(*drawn)

        def loss(part: MicroBatch) -> LossOutput:
            return LossOutput(policy.logprobs(part).mean())

        started = time.perf_counter()
        with policy.arithmetic():
            batch = collect(policy, tasks, step, sampling, control, pool=self._scoring.scorer.pool)
            batch = with_sequences(batch, policy.chat, settings.method)
            parts = plan_passes(policy.budget, batch.sequences, settings.method.scores_samples)
            accumulate(policy, parts, loss, control, batch.prefixes)
        mx.synchronize()
        return time.perf_counter() - started


def time_paths(settings: Settings, control: Control) -> Metrics:
    """Each path that the run could take is turned off in turn, while the others stay on."""
    settings = next((arm.settings for arm in arms_of(settings)), settings)
    if not settings.method.needs.model:
        raise InputError(f"{settings.method.name} has no model, and so no fast path to time.")
    with closing(_Rehearsal(changed(settings, {"train.fast_paths": None}), control)) as trainer:
        trainer.policy.choose(PathChoice.of(_ALL_ON))
        pairs = _timed(trainer, [name for name, is_on in asdict(trainer.policy.fast_paths).items() if is_on], control)
        verdicts = {name: verdict for name, own in pairs.items() if (verdict := _verdict(own)) is not None}
        timing, precision = trainer.timing(verdicts), precision_name(trainer.policy.network)
    keep(timing, control)
    paths = [
        {"path": name, "seconds_on": fmean(on for on, _ in own), "seconds_off": fmean(off for _, off in own)}
        | {"is_quicker": verdicts.get(name), "is_taken": name in PathChoice.of(verdicts).preferred}
        for name, own in pairs.items()
    ]
    about = {"model": settings.model.name, "method": settings.method.name, "precision": precision}
    return about | {"shape": asdict(timing.shape), "paths": paths}


def time_stand_ins(control: Control) -> Iterator[Metrics]:
    """A run that samples and one of pairs, on a model with random weights."""
    with tempfile.TemporaryDirectory() as scratch:
        (model := Path(scratch, "model")).mkdir()
        vocabulary = {token: index for index, token in enumerate([*_SPECIAL, *string.ascii_lowercase, *": "])}
        write_character_tokenizer(model, vocabulary, _SPECIAL, {"chat_template": chat_template("")})
        write_network(model, random_text_network(_STAND_IN), _STAND_IN)
        for method in ("grpo", "dpo"):
            yield time_paths(_stand_in_settings(model, method), control) | {"model": "a random model"}


def _stand_in_settings(model: Path, method: str) -> Settings:
    chance, samples = stream("stand-in"), method == "grpo"

    def text(least: int, most: int) -> str:
        return "".join(chance.choice(list(string.ascii_lowercase), chance.integers(least, most + 1)))

    replies = ("answer",) if samples else ("chosen", "rejected")
    rows = [
        {"prompt": text(_QUESTION_TOKENS // 2, 3 * _QUESTION_TOKENS // 2)}
        | {name: text(1, 2 * _REPLY_TOKENS) for name in replies}
        for _ in range(8)
    ]
    (source := model.with_name(f"{method}.json")).write_text(json.dumps(rows))
    return validate(
        {
            "model": {"name": str(model)},
            "data": {"source": str(source), "holdout": 0, "system": text(_SYSTEM_TOKENS, _SYSTEM_TOKENS)},
            "method": {"name": method} | ({"max_completion_length": _REPLY_TOKENS} if samples else {}),
            "train": {"batch_size": 2 if samples else 4},
            "rewards": [{"name": "cer"}] if samples else [],
        }
    )


def _timed(trainer: _Rehearsal, names: list[str], control: Control) -> dict[str, list[tuple[float, float]]]:
    """Each path's seconds on and off in each round. A first round, in which a GPU compiles kernels, is not counted."""
    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for number in range(_ROUNDS + 1):
        if not (undecided := [name for name in names if not _is_decided(pairs[name])]):
            break
        control.emit(Progress(f"timing {', '.join(undecided)} (round {number})" if number else "warming up"))
        on = trainer.seconds(number + 1, _ALL_ON, Unshown(control))
        for name in undecided:
            off = trainer.seconds(number + 1, _ALL_ON | {name: False}, Unshown(control))
            pairs[name] += [(on, off)] if number else []
    return pairs


def _verdict(pairs: list[tuple[float, float]]) -> bool | None:
    """Whether the path is quicker, or None if it makes no clear difference."""
    if all(off > _MARGIN * on for on, off in pairs):
        return True
    return False if all(on > _MARGIN * off for on, off in pairs) else None


def _is_decided(pairs: list[tuple[float, float]]) -> bool:
    factor = math.prod(off / on for on, off in pairs)
    return _verdict(pairs) is None or max(factor, 1 / factor) > _BEYOND_DOUBT
