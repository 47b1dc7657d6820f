import pytest

from engine.core.control import Control
from engine.core.intervals import wilson_interval
from engine.core.state import State
from sessions.compare.summary import summarise
from sessions.editing.edits import check_edit
from sessions.store.revisions import Edit
from sessions.store.scores import best_step, held_out_scores
from sessions.store.writer import Writer
from tests.builders.text import new_session
from tui.library.table import Row, draw_table


def evaluate(writer, step, passed, is_saved=True, **others):
    """The reward rises, whatever pass@1 does."""
    version = writer.session.revision.reward_version
    figures = {"step": step, "reward": float(step), "reward_version": version, "rows": 50, "temperature": 1.0}
    if step:
        writer.append_step(figures, [])
    passes = {"pass_at_1": {"all": passed}, "overall_pass_at_1": wilson_interval(passed, 50), "success": "exact_match"}
    writer.append_evaluation(figures | passes | others, [])
    if is_saved:
        writer.checkpoint(step, State({}, {}))


@pytest.fixture
def writer(tmp_path, chat_model):
    changes = {"rewards.exact_match.function": "exact_match", "train.keep_checkpoints": 2, "train.steps": 9}
    with Writer(new_session(tmp_path / "project", chat_model, changes)) as writer:
        yield writer


def test_a_run_that_collapsed_keeps_its_best_checkpoint_and_shows_where_it_ended(tiller, writer):
    for step, passed in enumerate([0.2, 0.307, 0.1, 0.0]):
        evaluate(writer, step, passed)
    assert writer.session.checkpoints.steps() == [1, 3]
    [listed] = tiller.json("list")
    assert [listed[key] for key in ("score", "score_step", "last_score", "last_score_step")] == [0.307, 1, 0.0, 3]
    assert "pass@1 0.307 → 0 " in tiller("list").stdout
    line = draw_table([Row(writer.session, "run", [summarise(writer.session)])], 120, "age", set())[1].plain
    assert "0.31→0.00 pass@1" in line
    assert "▆█▃▁" in line


def test_the_best_step_has_a_checkpoint(writer):
    for step, passed in enumerate([0.2, 0.9, 0.1]):
        evaluate(writer, step, passed, is_saved=step != 1)
    assert (best_step(writer.session), best_step(writer.session, 1)) == (0, 1)


@pytest.mark.parametrize("difference", [{"temperature": 0.0}, {"rows": 20}, {"success": "vowels"}])
def test_only_evaluations_on_the_same_terms_compete(writer, difference):
    evaluate(writer, 0, 0.9)
    evaluate(writer, 1, 0.1, **difference)
    assert best_step(writer.session) == 1


@pytest.mark.parametrize(
    ("change", "steps"), [({"rewards.vowels.weight": 0}, [0, 1]), ({"rewards.exact_match.case_sensitive": True}, [1])]
)
def test_pass_at_1_compares_across_an_edit_unless_its_own_reward_changed(writer, change, steps):
    evaluate(writer, 0, 0.9)
    writer.commit(check_edit(writer.session, Edit(change), Control()).proposal)
    evaluate(writer, 1, 0.1)
    assert [point.step for point in held_out_scores(writer.session).points] == steps
