"""`logprob_gap`, and the step that is redone on the plain path when it is too large."""

from contextlib import closing

import mlx.core as mx
import pytest

from engine.core.control import Control
from engine.core.events import Notice
from engine.core.ranks import Ranks
from engine.core.state import State
from engine.models.backend import FastPaths
from engine.models.text.backend import TextBackend
from engine.settings.loading import changed, load_settings
from engine.trainer import build_trainer
from engine.training import step as step_module
from engine.training.agreement import gap_of
from tests.builders.episodes import write_episodes
from tests.builders.marks import slow_after
from tests.builders.responses import write_method_project
from tests.builders.text import Recorder, write_model_in, write_project
from tests.builders.vision import write_vision_project

FILTERED = {"method.temperature": 0.4, "method.top_k": 9, "method.top_p": 0.8, "method.max_completion_length": 4}
CONSTANT = "def vowels(a, b): return 1"


def training(toml):
    return closing(build_trainer(load_settings(toml), Control()))


def plant(monkeypatch, where, even_on_plain=False):
    """After the probe, as a kernel would be that is wrong only at a real step's shapes."""
    outputs, decoders = TextBackend.outputs, TextBackend.decoders

    def wrong_outputs(backend, batch, paths):
        is_wrong = backend.network.training and (paths.prompt_sharing or even_on_plain)
        return outputs(backend, batch, paths) * (1.5 if is_wrong else 1)

    def wrong_decoders(backend, prompts, copies, between_prompts, room, paths, common=None):
        for decoder in decoders(backend, prompts, copies, between_prompts, room, paths, common):
            decoder.logits_BV *= 1.5 if paths.prompt_sharing else 1
            yield decoder

    monkeypatch.setattr(
        TextBackend, *(("outputs", wrong_outputs) if where == "gradient" else ("decoders", wrong_decoders))
    )


@pytest.mark.parametrize("kind", slow_after(2, ["grpo", "ppo", "gkd", "episodes", "vision"]))
def test_rounding_is_all_that_parts_a_trainer_from_its_sampler(tmp_path, request, chat_model, monkeypatch, kind):
    monkeypatch.setattr(step_module, "measured_gap", None)  # No pass is made for it.
    changes = FILTERED | {"train.learning_rate": 0.03}
    if kind == "grpo":
        toml = write_project(tmp_path, chat_model, changes | {"method.num_iterations": 2})
    elif kind == "episodes":
        toml = write_episodes(tmp_path, chat_model, changes={"method.temperature": 1.3})
    elif kind == "vision":
        toml = write_vision_project(tmp_path, request.getfixturevalue("vision_model"), {"method.temperature": 2.0})
    else:
        own = {"method.lmbda": 1.0, "method.loss_scale": "all"} if kind == "gkd" else {"method.num_ppo_epochs": 2}
        toml = write_method_project(tmp_path, chat_model, kind, changes | own)
    with training(toml) as trainer:
        metrics = trainer.step(Control()).metrics
    assert 0 <= metrics["logprob_gap"] < 1e-4
    assert "disagreement" not in metrics


def test_a_step_with_no_pass_over_samples_has_no_gap(tmp_path, chat_model, build_method):
    assert build_method("gkd", {"method.lmbda": 0.0}).step(Control()).metrics["logprob_gap"] is None
    with training(write_project(tmp_path, chat_model, {"method.beta": 0.0}, CONSTANT)) as trainer:
        assert trainer.step(Control()).metrics["logprob_gap"] is None


@pytest.mark.parametrize("precision", slow_after(1, ["bfloat16", "float16", "4-bit"]))
def test_half_precision_is_no_disagreement(tmp_path, precision):
    with training(write_project(tmp_path, "", write_model_in(precision, tmp_path / "model") | FILTERED)) as trainer:
        rows = [trainer.step(Control()).metrics for _ in range(2)]
    assert not any("disagreement" in row for row in rows)
    assert any(row["logprob_gap"] is not None for row in rows)


@pytest.mark.parametrize(("where", "dropout"), slow_after(1, [("sampler", 0.0), ("gradient", 0.3)]))
def test_a_wrong_fast_path_is_left_and_its_step_redone(tmp_path, chat_model, monkeypatch, where, dropout):
    changes, control = {"lora.dropout": dropout}, Recorder()
    toml = write_project(tmp_path, chat_model, changes)
    with training(write_project(tmp_path / "plain", chat_model, changes | {"train.fast_paths": []})) as plain:
        expected = [plain.step(Control()) for _ in range(2)]
    with training(toml) as trainer, training(toml) as resumed:
        plant(monkeypatch, where)
        first = trainer.step(control)
        trainer.state().save(tmp_path)
        resumed.restore(State.load(tmp_path))
        found = first.metrics.pop("disagreement")
        assert found["fell_back"]
        assert found["plain_gap"] < 1e-4 < found["limit"] < found["gap"]
        assert [first, resumed.step(control)] == expected
        assert ["plain path" in notice.text for notice in control.of(Notice)] == [True]
        resumed.configure(changed(load_settings(toml), {"train.fast_paths": ["prompt_sharing"]}))
        assert resumed.policy.fast_paths == FastPaths(prompt_sharing=True)


@pytest.mark.slow
def test_where_the_plain_path_is_no_better_the_run_goes_on_and_does_not_try_again(tmp_path, chat_model, monkeypatch):
    toml = write_project(tmp_path, chat_model)
    with training(toml) as trainer, training(toml) as unchecked:
        plant(monkeypatch, "gradient", even_on_plain=True)
        first, second = (trainer.step(Control()).metrics["disagreement"] for _ in range(2))
        assert (first["fell_back"], first["plain_gap"]) == (False, pytest.approx(first["gap"], rel=0.01))
        assert second["plain_gap"] is None
        monkeypatch.setattr(step_module.Gap, "is_explained", True)
        for _ in range(2):
            unchecked.step(Control())
        assert all(
            mx.array_equal(each, unchecked.state().arrays[name]) for name, each in trainer.state().arrays.items()
        )


def test_dropout_is_not_taken_for_a_fault(tmp_path, chat_model):
    with training(write_project(tmp_path, chat_model, {"lora.dropout": 0.5, "train.learning_rate": 0.1})) as trainer:
        rows = [trainer.step(Control()).metrics for _ in range(3)]
    assert rows[-1]["logprob_gap"] > 0.01
    assert not any("disagreement" in row for row in rows)


def test_a_rank_with_no_pass_has_the_gap_of_the_others(build_method):
    class Three(Ranks):
        def exchange(self, value):
            return [value, [1.0, 20, 0.001], [2.0, 5, 0.01]]

    control = Control()
    control.ranks = Three()
    gap = gap_of(build_method("ppo", {"method.temperature": 0.5}).policy, [], control)
    assert (gap.size, gap.limit) == pytest.approx((0.12, 0.04))
