from dataclasses import replace

import mlx.core as mx
import pytest

from engine.doctor import trials
from engine.models import policy
from engine.models.passes import packing as packed_rows
from engine.models.text import backend as text_backend
from engine.sampling import decoding
from engine.training import gradients, optimizer
from tests.builders.marks import slow_after


@pytest.mark.slow
def test_every_trial_passes_here(tiller):
    rows = tiller.json("doctor", "--train")
    assert len({(row["precision"], row["architecture"], row["method"]) for row in rows}) == 4 * 3 * 3 + 3
    assert [row for row in rows if row["problems"] or not 0 < row["gradient_error"] < 0.1] == []


def drop_the_prefixs_gradient(monkeypatch):
    through = gradients._Summed.through
    monkeypatch.setattr(gradients._Summed, "through", lambda *given: gradients.LossOutput(0 * through(*given).loss))


def sample_at_another_temperature(monkeypatch):
    monkeypatch.setattr(decoding, "_draw_compiled", lambda logits, _, *rest: decoding.draw_tokens(logits, 0.8, *rest))


def forget_adams_moments(monkeypatch):
    restore = optimizer.Optimizer.restore

    def forgetting(own, state):
        restore(own, type(state)({name: each for name, each in state.arrays.items() if name[:2] != "m/"}, state.values))

    monkeypatch.setattr(optimizer.Optimizer, "restore", forgetting)


def let_packed_rows_see_each_other(monkeypatch):
    def seeing_all(network, packing, span):
        return packed_rows.packed_outputs(network, replace(packing, ends=[999] * len(packing.ends)), span)

    monkeypatch.setattr(text_backend, "packed_outputs", seeing_all)


def lose_a_token(monkeypatch):
    logprobs = policy.token_logprobs
    monkeypatch.setattr(policy, "token_logprobs", lambda logits, targets, t: logprobs(logits, mx.roll(targets, 1), t))


# The strictest tolerance, and the loosest.
@pytest.mark.parametrize("precision", slow_after(1, ["float32", "bfloat16"]))
@pytest.mark.parametrize(
    ("plant", "method", "problem"),
    [
        (drop_the_prefixs_gradient, "grpo", "gradient is off"),
        (sample_at_another_temperature, "grpo", "log-probabilities are off"),
        (forget_adams_moments, "dpo", "resumed step differs"),
        (let_packed_rows_see_each_other, "dpo", "packing is not taken, as its log-probabilities moved"),
        (lose_a_token, "dpo", "log-probabilities are off"),
    ],
)
def test_a_planted_fault_fails_its_trial(monkeypatch, precision, plant, method, problem):
    plant(monkeypatch)
    assert problem in " ".join(trials.run_trial(precision, "attention", method).problems)


@pytest.mark.slow
def test_a_failure_exits_1_with_a_block_for_a_bug_report(tiller, monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "ARCHITECTURES", ["attention"])
    monkeypatch.setattr(trials, "METHODS", ["dpo"])
    monkeypatch.setattr(trials, "PRECISIONS", ["float32", "4-bit"])
    monkeypatch.setitem(trials.TOLERANCES, "4-bit", (0, 0))
    table, block, _ = tiller("doctor", "--train", status=1).stdout.split("```")
    rows = [line.split() for line in table.splitlines() if " dpo " in line]
    assert [(row[0], row[-1]) for row in rows] == [("float32", "ok"), ("4-bit", "FAILED")]
    assert all(part in block for part in ("mlx-lm", "device", "4-bit", "gradient is off"))
    assert str(tmp_path) not in block
