"""Metal's failures, planted in the words that MLX gives them."""

import pytest

from engine.core.control import Control
from engine.core.events import Notice
from engine.learners.groups import GroupLearner
from engine.models.load import load_policy
from engine.models.passes.shared_cache import SharedCache
from engine.training.optimizer import Optimizer
from sessions.running.machine import shortage
from sessions.running.runner import Runner
from sessions.store.session import RunState
from tests.builders.text import bare_settings, new_session, write_project

FAILED = "[METAL] Command buffer execution failed: {} (0000000e:kIOGPUCommandBufferCallbackError{})."
WATCHDOG = FAILED.format("Impacting Interactivity", "ImpactingInteractivity")
SHUT_OUT = FAILED.format("Ignored (for causing prior/excessive GPU errors)", "SubmissionsIgnored")
NO_COMPILER = "[metal::Device] Unable to load kernel v_copyfloat32bfloat16\nUnable to reach MTLCompilerService."
SHORT = {"train.steps": 2, "train.eval_every": 0, "train.checkpoint_every": 0}


@pytest.fixture(scope="module")
def straight(train_once, chat_model):
    return train_once(lambda folder: write_project(folder, chat_model, SHORT))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (WATCHDOG, "watchdog"),
        (FAILED.format("Caused GPU Timeout Error", "Timeout"), "watchdog"),
        (FAILED.format("Insufficient Memory", "OutOfMemory"), "Out of memory"),
        ("[metal::malloc] Resource limit (499000) exceeded.", "Out of memory"),
        (FAILED.format("Discarded (victim of GPU error/recovery)", "InnocentVictim"), "aborted"),
        (SHUT_OUT, "no more GPU work"),
        (NO_COMPILER, "login"),
    ],
)
def test_each_failure_is_named(tmp_path, text, told):
    assert told in str(shortage(RuntimeError(text), tmp_path))
    assert shortage(ValueError(text), tmp_path) is None


@pytest.mark.parametrize(
    ("text", "times", "state"),
    [
        (WATCHDOG, 2, RunState.FINISHED),
        pytest.param(WATCHDOG, 3, RunState.PAUSED, marks=pytest.mark.slow),
        pytest.param(NO_COMPILER, 1, RunState.FAILED, marks=pytest.mark.slow),
        (SHUT_OUT, 9, RunState.FAILED),
    ],
)
def test_a_run_saves_and_goes_on_exactly(tiller, tmp_path, chat_model, straight, text, times, state):
    session, left, notices = new_session(tmp_path / "project", chat_model, SHORT), [text] * times, []

    def failing(usual):
        def call(*given):
            if session.steps_done and left:
                raise RuntimeError(left.pop())
            return usual(*given)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroupLearner, "loss", failing(GroupLearner.loss))
        if text == SHUT_OUT:  # Nothing more can be computed, so the trainer cannot even go back.
            patch.setattr(Optimizer, "restore", failing(Optimizer.restore))
        runner = Runner(session, attended=False)
        patch.setattr(runner.events, "put", lambda event: isinstance(event, Notice) and notices.append(event.text))
        runner.start()
        runner.wait()
    assert (session.status().state, 1 in session.checkpoints.steps()) == (state, True)
    assert sum("tries again" in notice for notice in notices) == (2 if text == WATCHDOG else 0)
    if state is not RunState.FINISHED:
        assert session.status().reason == str(shortage(RuntimeError(text), tmp_path))
        tiller("resume", session.folder)
    assert tiller.history(session.folder) == tiller.history(straight())


def test_a_failure_while_the_model_loads_is_not_held_against_a_fast_path(chat_model, monkeypatch):
    def failing(*_):
        raise RuntimeError(WATCHDOG)

    monkeypatch.setattr(SharedCache, "update_and_fetch", failing)
    with pytest.raises(RuntimeError, match="Interactivity"):
        load_policy(bare_settings({"model.name": str(chat_model)}), Control())
