"""Each trainer's step, against its formula on whole conversations run one at a time."""

import math
from statistics import fmean

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.utils import load_model

from engine.core.control import Control, Interrupted
from engine.core.errors import InputError
from engine.core.events import Notice
from tests.builders.passes import micro_batch
from tests.builders.responses import LABELLED, NAMES, PAIRS, write_teacher
from tests.builders.text import VOCABULARY, Recorder, write_model, write_rows

WHOLE_BATCH = {"data.holdout": 0, "train.batch_size": 4, "train.learning_rate": 0.0}


def spelled(text):
    return [VOCABULARY[letter] for letter in text]


def logprobs_of(network, prompt, reply, temperature=1.0):
    """(T, V), at each token of the reply."""
    tokens = [1, *spelled(f"u:{prompt}"), 3, *spelled("a:"), *reply]
    return np.array(nn.log_softmax(network(mx.array([tokens[:-1]]))[0, -len(reply) :] / temperature))


def summed(network, prompt, text):
    reply = [*spelled(text), 3]
    return float(logprobs_of(network, prompt, reply)[range(len(reply)), reply].sum())


def moved(trainer):
    """Away from its reference, so that no term vanishes."""
    mx.random.seed(5)
    weights = trainer.policy.weights()
    trainer.policy.set_weights({name: w + 0.02 * mx.random.normal(w.shape) for name, w in weights.items()})
    state = trainer.state()
    state.arrays.update({f"weights/{name}": weight for name, weight in trainer.policy.weights().items()})
    trainer.restore(state)
    return trainer


def log_sigmoid(value):
    return -math.log1p(math.exp(-value))


@pytest.mark.parametrize("budget", [2048, 1], ids=["packed", "apart"])
@pytest.mark.parametrize("name", ["sft", "dpo", "cpo", "simpo", "orpo"])
def test_the_loss_on_pairs(build_method, chat_model, name, budget):
    trainer = moved(build_method(name, WHOLE_BATCH | {"train.micro_batch_tokens": budget}, PAIRS[:4]))
    policy, start, terms = trainer.policy.network, load_model(chat_model)[0], []
    for row in PAIRS[:4]:
        sums, known = (
            np.array([summed(network, row["prompt"], row[side]) for side in ("chosen", "rejected")])
            for network in (policy, start)
        )
        means = sums / [len(row["chosen"]) + 1, len(row["rejected"]) + 1]
        odds = means - np.log1p(-np.exp(means))
        preference = {
            "sft": 0,
            "dpo": log_sigmoid(0.1 * np.subtract(*(sums - known))),
            "cpo": log_sigmoid(0.1 * np.subtract(*sums)),
            "simpo": log_sigmoid(2 * np.subtract(*means) - 1),
            "orpo": 0.1 * log_sigmoid(np.subtract(*odds)),
        }
        terms.append((-preference[name], -sums[0], len(row["chosen"]) + 1))
    preference, nll, tokens = np.sum(terms, axis=0)
    expected = preference / 4 + (name != "dpo") * nll / tokens
    assert trainer.step(Control()).metrics["loss"] == pytest.approx(expected, abs=1e-4)


def test_ktos_loss_and_its_reference_point(build_method, chat_model):
    trainer = build_method(
        "kto", WHOLE_BATCH | {"train.learning_rate": 3e-3}, [row | {"label": True} for row in LABELLED[:4]]
    )
    trainer.step(Control())  # Makes every response likelier after any prompt, which lifts z off its floor.
    state, trainer = (
        trainer.state(),
        build_method("kto", WHOLE_BATCH | {"method.undesirable_weight": 1.5}, LABELLED[:4]),
    )
    trainer.restore(state)
    result, start = trainer.step(Control()), load_model(chat_model)[0]

    def delta(group, other):
        text = other.rollouts[0].completion
        return summed(trainer.policy.network, group.prompt, text) - summed(start, group.prompt, text)

    z = fmean(delta(group, result.groups[index - 1]) for index, group in enumerate(result.groups))
    signs = [1 if group.columns["label"] else -1 for group in result.groups]
    losses = [
        (1 if sign > 0 else 1.5) * (1 - math.exp(log_sigmoid(0.1 * sign * (delta(group, group) - z))))
        for sign, group in zip(signs, result.groups, strict=True)
    ]
    assert z > 0.1
    assert (result.metrics["z"], result.metrics["loss"]) == pytest.approx((z, fmean(losses)), abs=1e-4)


@pytest.mark.parametrize(("lmbda", "source"), [(0.0, "data"), (1.0, "student")])
def test_gkds_loss_and_the_tokens_where_the_models_differ_most(build_method, tmp_path, lmbda, source):
    trainer = build_method("gkd", WHOLE_BATCH | {"method.lmbda": lmbda, "method.beta": 0.0}, PAIRS[:4])
    result, teacher, divergences = trainer.step(Control()), load_model(tmp_path / "teacher")[0], []
    for group in result.groups:
        [rollout] = group.rollouts
        ours, theirs = (
            logprobs_of(each, group.prompt, rollout.token_ids, 0.9) for each in (trainer.policy.network, teacher)
        )
        divergences += list(by_token := (np.exp(theirs) * (theirs - ours)).sum(axis=1))
        worst = rollout.details["differences"][0]
        assert (rollout.details["source"], worst["position"]) == (source, by_token.argmax())
        assert VOCABULARY[worst["teacher"]] == theirs[by_token.argmax()].argmax()
        assert (rollout.completion == group.columns["chosen"]) == (source == "data")
    assert result.metrics["loss"] == pytest.approx(fmean(divergences), abs=1e-4)


def test_gkd_needs_responses_unless_it_samples_them_all(build_method):
    prompts = [{"prompt": row["prompt"]} for row in PAIRS]
    with pytest.raises(InputError, match=r"found the columns prompt, but gkd needs a response.*lmbda = 1"):
        build_method("gkd", rows=prompts)
    assert build_method("gkd", {"method.lmbda": 1.0}, prompts).evaluate(Control())["own_samples"] == 1


def test_a_reference_model_replaces_the_starting_policy(build_method, tmp_path, chat_model):
    other = write_teacher(tmp_path / "other")
    group = build_method("dpo", {"method.ref_model": str(other)}).step(Control()).groups[0]
    ours, theirs = (summed(load_model(each)[0], group.prompt, group.columns["chosen"]) for each in (chat_model, other))
    assert group.rollouts[0].reward == pytest.approx(0.1 * (ours - theirs), abs=1e-4)


@pytest.mark.parametrize("name", ["dpo", "kto", "ppo"])
def test_under_lora_the_reference_is_no_second_copy(build_method, monkeypatch, name):
    trainer = build_method(name)
    monkeypatch.setattr("engine.models.text.backend.load_model", None)
    assert trainer.step(Control()).metrics["grad_norm"] > 0


@pytest.mark.parametrize("dropout", [0, 0.1], ids=["packed", "padded"])
def test_a_pair_shares_its_prompts_pass(build_method, monkeypatch, dropout):
    trainer, shapes = build_method("cpo", {"train.batch_size": 1, "lora.dropout": dropout}), []
    network_class = type(trainer.policy.network)
    forward = network_class.__call__
    monkeypatch.setattr(network_class, "__call__", lambda *a, **k: shapes.append(a[1].shape) or forward(*a, **k))
    [group] = trainer.step(Control()).groups
    shared, replies = len(group.prompt) + 5, [len(each.token_ids) for each in group.rollouts]
    assert shapes == ([(1, shared), (2, max(replies))] if dropout else [(1, shared + sum(replies))])


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("name", NAMES)
def test_each_method_moves_its_held_out_figure(build_method, tmp_path, name, rank):
    rate = {"train.learning_rate": 3e-3 if rank else 1e-3, "train.batch_size": 4, "train.eval_samples": 8}
    if name == "gkd":  # How far a divergence can fall depends on the rows, so they are named.
        rate["data.eval_source"] = str(write_rows(tmp_path / "test.jsonl", [PAIRS[row] for row in (2, 7, 9, 10)]))
    trainer = build_method(name, {"lora.rank": rank} | rate)
    own = {"sft": ("loss", -1), "gkd": ("divergence", -0.05), "ppo": ("reward", 0.3)}
    own["orpo"] = ("margin", 0.1)  # Its margin is a mean over tokens, times a beta of 0.1: this is a nat a token.
    figure, gain = own.get(name, ("margin", 0.3))
    before = trainer.evaluate(Control())[figure]
    for _ in range(8):
        trainer.step(Control())
    assert (trainer.evaluate(Control())[figure] - before) / gain > 1


@pytest.mark.slow
def test_ppos_value_head_learns_what_to_expect(build_method):
    changes = {"rewards": [{"name": "length", "max_length": 99}], "train.learning_rate": 3e-3}
    trainer = build_method("ppo", changes)
    first, *_, last = (trainer.step(Control()) for _ in range(8))
    assert (first.metrics["value"], first.metrics["updates"]) == (0, 4)
    assert first.metrics["kl"] == pytest.approx(0, abs=1e-5)
    assert last.metrics["value_loss"] < first.metrics["value_loss"] / 4
    assert last.groups[0].rollouts[0].details["value"] > 0.5


@pytest.mark.parametrize("architecture", ["mamba", "qwen3_5", "gpt2"])
@pytest.mark.slow
def test_a_heads_output_at_a_token_is_of_those_before_it(build_method, tmp_path, architecture):
    policy = moved(build_method("ppo", model=write_model(tmp_path / "model", architecture))).policy
    prompts, completions = [[1, 5, 6], [1, 9, 8, 7, 6]], [[10, 11, 12], [13]]
    values = policy.logprobs_and_head(micro_batch(prompts, completions), 1.0)[1]
    owner = policy.network.get("language_model", policy.network)
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        hidden = owner.get("model", owner.get("backbone"))(mx.array([prompt + completion[:-1]]), None)
        expected = policy.network.value_head(hidden)[0, len(prompt) - 1 :, 0]
        np.testing.assert_allclose(values[row, : len(completion)], expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_step_that_is_cut_short_is_done_again_the_same(build_method, name):
    class Impatient(Control):
        def __init__(self, patience):
            self.left = patience

        def poll(self):
            self.left -= 1
            if self.left == 0:
                raise Interrupted

    trainer, counting = build_method(name), Impatient(0)
    trainer.step(Control())
    state, expected = trainer.state(), trainer.step(counting)
    trainer.restore(state)
    with pytest.raises(Interrupted):
        trainer.step(Impatient(-counting.left))
    trainer.restore(state)
    assert trainer.step(Control()) == expected


@pytest.mark.parametrize("name", ["sft", "dpo", "reward"])
def test_long_rows_are_skipped_and_counted_not_cut(build_method, name):
    rows, control = [PAIRS[0], PAIRS[1] | {"chosen": "a" * 40}], Recorder()
    result = build_method(name, WHOLE_BATCH | {"data.max_length": 30}, rows).step(control)
    assert {group.prompt for group in result.groups} == {PAIRS[0]["prompt"]}
    assert result.metrics["skipped_rows"] >= 3
    assert "data.max_length" in control.of(Notice)[0].text
    with pytest.raises(InputError, match=r"data\.max_length"):
        build_method(name, WHOLE_BATCH | {"data.max_length": 5}, rows).step(control)
