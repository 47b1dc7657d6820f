import math
from contextlib import ExitStack, closing

import mlx.core as mx
import numpy as np
import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import GroupsUpdated, Notice
from engine.learners.groups import GroupLearner
from engine.learners.planning import pack_groups
from engine.models.load import load_policy
from engine.models.policy import Policy
from engine.sampling import showing
from engine.settings import TrainSettings
from engine.trainer import build_trainer
from engine.training.gradients import Gradient
from engine.training.optimizer import Optimizer, learning_rate
from tests.builders.marks import slow_after
from tests.builders.passes import sequences_of
from tests.builders.text import GROUP_METHODS, VOWELS, Recorder, bare_settings, project_settings, write_model

CONSTANT = "def vowels(response, ground_truth):\n    return 1\n"
FIRST_GROUP_TIES = "def vowels(completions, **_):\n    return [0] * 4 + list(range(len(completions) - 4))\n"


@pytest.fixture
def build(tmp_path, chat_model):
    with ExitStack() as stack:

        def building(changes=None, code=VOWELS, model=chat_model):
            settings = project_settings(tmp_path, model, changes, code)
            return stack.enter_context(closing(build_trainer(settings, Control())))

        yield building


@pytest.fixture
def differentiated(monkeypatch):
    """How many completions went through each backward pass."""
    counts, logprobs = [], Policy.logprobs

    def counting(policy, batch, temperature):
        if policy.network.training:
            counts.append(len(batch.sequences))
        return logprobs(policy, batch, temperature)

    monkeypatch.setattr(Policy, "logprobs", counting)
    return counts


def flat(weights):
    return np.concatenate([np.ravel(weight.astype(mx.float32)) for weight in weights.values()])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "rank"), [*((method, 4) for method in GROUP_METHODS), ("grpo", 0)])
def test_each_method_raises_its_reward(build, method, rank):
    trainer = build({"method.name": method, "lora.rank": rank, "train.learning_rate": 3e-3, "train.eval_samples": 8})
    before = trainer.evaluate(Control())["reward"]
    steps = [trainer.step(Control()).metrics for _ in range(15)]
    assert steps[0]["grad_norm"] > 0
    assert trainer.evaluate(Control())["reward"] > before + 0.5


@pytest.mark.parametrize("rank", [4, 0])
def test_a_quantised_model_trains(build, tmp_path, rank):
    trainer = build({"lora.rank": rank}, model=write_model(tmp_path / "4-bit", quantised=True))
    before = flat(trainer.policy.weights())
    trainer.step(Control())
    assert np.abs(flat(trainer.policy.weights()) - before).max() == pytest.approx(1e-3, rel=0.01)


def test_lora_is_on_every_linear_layer_of_the_blocks_and_nothing_else_trains(build):
    policy = build({"lora.alpha": 8}).policy
    assert len(policy.weights()) == 2 * 7 * 2
    assert all(".lora_" in name for name in policy.weights())
    assert policy.network.layers[0].mlp.up_proj.scale == 2


@pytest.mark.parametrize("rank", [4, 0])
def test_kl_is_measured_from_the_starting_policy(build, rank):
    def kls(rate):
        trainer = build({"lora.rank": rank, "method.beta": 0.04, "train.learning_rate": rate})
        return [trainer.step(Control()).metrics["kl"] for _ in range(2)]

    assert kls(1e-12) == pytest.approx([0, 0], abs=1e-9)
    assert kls(1e-3)[1] > 1e-5


@pytest.mark.parametrize(("beta", "expected"), [(0.0, [4, 4]), (0.04, [4, 8])])
def test_a_tied_group_is_differentiated_only_for_its_kl(build, differentiated, beta, expected):
    trainer = build({"method.beta": beta}, FIRST_GROUP_TIES)
    assert [trainer.step(Control()).metrics["tied_fraction"] for _ in range(2)] == [0.5, 0.5]
    assert differentiated == expected


def test_ties_cost_no_pass_while_the_policy_is_still_the_reference(build, monkeypatch):
    trainer = build({"method.beta": 0.04}, CONSTANT)
    monkeypatch.setattr(Policy, "logprobs", lambda *_: pytest.fail("A pass was made."))
    for _ in range(2):
        metrics = trainer.step(Control()).metrics
        assert (metrics["kl"], metrics["updates"]) == (0, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"method.beta": 0.5, "method.num_iterations": 2},
        {"method.beta": 0.5, "method.mask_truncated_completions": True, "method.stop": ["a", "b", "c", "d", "e"]},
    ],
)
def test_the_passes_that_a_first_step_skips_change_nothing(build, monkeypatch, differentiated, changes):
    def stepped():
        trainer, _ = build(changes, FIRST_GROUP_TIES), differentiated.clear()
        trainer.step(Control())
        moments = {name: array for name, array in trainer.state().arrays.items() if name.startswith("m/")}
        return flat(moments), sum(differentiated)

    skipping, rows = stepped()
    monkeypatch.setattr(GroupLearner, "_has_gradient", lambda *_: True)
    monkeypatch.setattr(Optimizer, "updates_made", 1)
    whole, every_row = stepped()
    np.testing.assert_allclose(skipping, whole, atol=1e-4 * np.abs(whole).max())
    assert rows == every_row if "method.num_iterations" in changes else 0 < rows < 4


@pytest.mark.parametrize("method", slow_after(1, GROUP_METHODS))
def test_skipping_ties_and_splitting_batches_change_no_gradient(build, monkeypatch, differentiated, method):
    def first_moments(changes):
        trainer = build({"method.name": method, "method.beta": 0.0, "train.batch_size": 3, **changes}, FIRST_GROUP_TIES)
        trainer.step(Control())
        return flat({name: array for name, array in trainer.state().arrays.items() if name.startswith("m/")})

    skipping, split = first_moments({}), first_moments({"train.micro_batch_tokens": 15})
    monkeypatch.setattr(GroupLearner, "_has_gradient", lambda *_: True)
    whole = first_moments({})
    assert (differentiated[0], differentiated[-1]) == (8, 12)
    assert max(differentiated[1:-1]) < 4
    for other in (skipping, split):
        np.testing.assert_allclose(other, whole, atol=1e-5 * np.abs(whole).max())


def test_a_step_where_everything_ties_moves_nothing(build, differentiated):
    trainer = build({"method.beta": 0.0, "method.track_kl": True}, CONSTANT)
    before = flat(trainer.policy.weights())
    metrics = trainer.step(Control()).metrics
    assert (metrics["loss"], metrics["updates"], metrics["tied_fraction"], differentiated) == (0, 0, 1, [])
    assert metrics["kl"] == pytest.approx(0, abs=1e-9)
    assert (flat(trainer.policy.weights()) == before).all()


def test_later_iterations_are_clipped_against_the_sampling_policy(build):
    narrow = {"method.epsilon": 1e-4, "method.name": "gspo"}
    once, thrice = (build(narrow | {"method.num_iterations": count}).step(Control()).metrics for count in (1, 3))
    assert (once["updates"], once["clipped_fraction"]) == (1, 0)
    assert thrice["updates"] == 3
    assert 0.3 < thrice["clipped_fraction"] <= 2 / 3
    assert thrice["loss"] == once["loss"]


def test_sampling_is_in_eval_mode_and_the_gradient_in_train_mode(build, monkeypatch):
    trainer = build({"method.beta": 0.0})
    modes, call = [], type(trainer.policy.network).__call__

    def recording(network, inputs, **options):
        modes.append(network.layers[0].training)
        return call(network, inputs, **options)

    monkeypatch.setattr(type(trainer.policy.network), "__call__", recording)
    trainer.step(Control())
    assert modes == [False] * 7 + [True] * 2
    assert not trainer.policy.network.training


def test_an_update_that_is_not_finite_is_skipped_and_reported(build, monkeypatch):
    trainer, control, logprobs = build({"method.beta": 0.0}), Recorder(), Policy.logprobs
    monkeypatch.setattr(Policy, "logprobs", lambda *arguments: logprobs(*arguments) * math.nan)
    before = flat(trainer.state().arrays)
    metrics = trainer.step(control).metrics
    assert (metrics["loss"], metrics["grad_norm"], metrics["updates"]) == (None, None, 0)
    assert "skipped" in control.of(Notice)[-1].text
    assert (flat(trainer.state().arrays) == before).all()


def test_completions_stream_and_are_scored_before_the_update(build, monkeypatch):
    monkeypatch.setattr(showing, "_SECONDS_BETWEEN_UPDATES", 0)
    control = Recorder()
    result = build().step(control)
    updates = [event.groups for event in control.of(GroupsUpdated)]
    lengths = [max(len(rollout.token_ids) for rollout in groups[0].rollouts) for groups in updates]
    assert lengths == [0, 1, 2, 3, 4, 5, 6, 6]
    assert updates[-2][0].rollouts[0].reward is None
    assert updates[-1] == result.groups


def test_evaluation_is_repeatable_and_leaves_training_as_it_was(build):
    evaluated, untouched = build(), build()
    assert evaluated.evaluate(Control()) == evaluated.evaluate(Control())
    assert evaluated.step(Control()) == untouched.step(Control())


def test_long_prompts_are_skipped_and_counted(build):
    trainer = build({"data.max_prompt_length": 14, "curriculum": None, "train.batch_size": 6})
    result = trainer.step(Control())
    assert result.metrics["skipped_rows"] > 0
    assert all(len(group.prompt) <= 8 for group in result.groups)
    with pytest.raises(InputError, match=r"data\.max_prompt_length"):
        build({"data.max_prompt_length": 3}).step(Control())


@pytest.mark.slow
def test_memory_is_flat_from_step_to_step(build):
    trainer = build()
    used = []
    for _ in range(20):
        trainer.step(Control())
        mx.synchronize()
        used.append(mx.get_active_memory())
    assert used[-1] <= used[2] + 10_000


def test_small_steps_add_up_in_half_precision(chat_model):
    policy = load_policy(
        bare_settings({"model.name": str(chat_model), "model.dtype": "bfloat16", "lora.rank": 0}), Control()
    )
    optimizer, train = Optimizer(policy), TrainSettings(learning_rate=1e-3)
    for step in range(1, 21):
        optimizer.apply(
            Gradient(0.0, {name: mx.ones(weight.shape) for name, weight in policy.weights().items()}), train, step
        )
    norm = policy.weights()["model.norm.weight"]
    assert policy.fast_paths.prompt_sharing
    assert norm.dtype == mx.bfloat16
    assert float(norm[0]) == pytest.approx(0.98, abs=0.003)


def test_the_gradient_is_clipped_and_its_norm_reported_unclipped(build):
    trainer = build({"train.max_grad_norm": 0.001})
    assert trainer.step(Control()).metrics["grad_norm"] > 0.01
    moments = flat({name: array for name, array in trainer.state().arrays.items() if name.startswith("m/")})
    assert np.linalg.norm(moments) == pytest.approx(0.1 * 0.001, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_learning_rate_schedules(schedule, rates):
    train = TrainSettings(learning_rate=1, steps=6, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(train, step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-6)


def test_micro_batches_hold_whole_groups_while_they_fit():
    short, long = [[5] * 2] * 4, [[5] * 10] * 4
    batches = pack_groups([sequences_of([1] * 5, short), sequences_of([2] * 5, long), sequences_of([3] * 5, short)], 26)
    assert [([prompt[0] for prompt in batch.shared_tokens], len(batch.sequences)) for batch in batches] == [
        ([2], 2),
        ([2], 2),
        ([1, 3], 8),
    ]
