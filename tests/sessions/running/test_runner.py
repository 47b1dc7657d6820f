"""Commands that arrive in the middle of a step."""

import time

import pytest

from engine.core.errors import InputError
from engine.core.events import GroupsUpdated, Notice
from engine.core.records import Question
from engine.sampling import showing
from sessions.link.messages import Answered, Checkpoint, EditAnswered, Mailbox, Pause, Resume, Step, Stop
from sessions.running.runner import Runner
from sessions.store.revisions import Edit
from sessions.store.session import RunState
from sessions.store.writer import Writer
from tests.builders.text import VOWELS, new_session, wait_until, write_project

DOUBLED = Edit({"rewards.vowels.weight": 2.0, "method.temperature": 0.5})
BROKEN = Edit(code={"rewards.py": "def vowels(response, truth):\n    return oops\n"})


class ScriptedRunner(Runner):
    """Sends itself a command once step 3 has written two tokens."""

    def __init__(self, session, command):
        super().__init__(session, attended=True)
        self._command, self.seen = command, []

    def emit(self, event):
        super().emit(event)
        self.seen.append(event)
        if self._command and self.position == (3, 2):
            self.send(self._command)
            self._command = None

    @property
    def position(self):
        updates = [event.groups for event in self.seen if isinstance(event, GroupsUpdated) and event.groups]
        return updates and (updates[-1][0].step, max(len(each.token_ids) for each in updates[-1][0].rollouts))

    @property
    def answers(self):
        return [event for event in self.seen if isinstance(event, EditAnswered)]


@pytest.fixture
def start(tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr(showing, "_SECONDS_BETWEEN_UPDATES", 0)
    runners = []

    def starting(command=None, code=VOWELS):
        session = new_session(tmp_path / str(len(runners)), chat_model, {"train.checkpoint_every": 0}, code)
        runners.append(ScriptedRunner(session, command))
        runners[-1].start()
        return session, runners[-1]

    yield starting
    for runner in runners:
        runner.send(Stop())
        assert runner.wait(30)


def reach(session, state, step):
    wait_until(lambda: session.status().state is state and session.steps_done == step)


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    return train_once(lambda folder: write_project(folder, chat_model, {"train.checkpoint_every": 0}))


@pytest.fixture
def straight(trained, tiller):
    return tiller.history(trained())


def test_pause_holds_between_tokens_then_steps_and_resumes(start, straight, tiller):
    session, runner = start(Pause())
    reach(session, RunState.PAUSED, 2)
    wait_until(lambda: 2 in session.checkpoints.steps())
    assert runner.position == (3, 2)
    runner.send(Step())
    reach(session, RunState.PAUSED, 3)
    runner.send(Resume())
    reach(session, RunState.FINISHED, 4)
    assert tiller.history(session.folder) == straight


def test_time_spent_paused_is_not_the_steps(start, monkeypatch):
    session, runner = start(Pause())
    reach(session, RunState.PAUSED, 2)
    runner.send(Checkpoint())
    wait_until(lambda: Notice("Saved step 2.") in runner.seen)
    now = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 1000)
    runner.send(Resume())
    reach(session, RunState.FINISHED, 4)
    assert 0 < next(session.metrics.at(3))["seconds"] < 500


def test_quitting_mid_step_saves_and_the_step_is_redone(start, straight, tiller):
    session, runner = start(Stop())
    assert runner.wait(30)
    assert (session.status().state, session.checkpoints.steps()[-1]) == (RunState.STOPPED, 2)
    tiller("resume", session.folder)
    assert tiller.history(session.folder) == straight


@pytest.mark.parametrize("command", [BROKEN, Edit({"seed": 4}), Edit({"curriculum.target": "z"}), Checkpoint()])
@pytest.mark.slow
def test_a_refused_edit_or_a_checkpoint_leaves_the_run_as_it_was(start, straight, tiller, command):
    session, runner = start(command)
    reach(session, RunState.FINISHED, 4)
    assert [answer.accepted for answer in runner.answers] == ([False] if isinstance(command, Edit) else [])
    assert len(session.revisions) == 1
    assert session.reward_code() == {"rewards.py": VOWELS}
    assert tiller.history(session.folder) == straight


def test_an_edit_mid_step_equals_the_same_edit_between_runs(start, tiller, tmp_path, chat_model):
    session, runner = start(DOUBLED)
    reach(session, RunState.FINISHED, 4)
    between = new_session(tmp_path / "between", chat_model, {"train.steps": 2})
    tiller("resume", between.folder)
    tiller("resume", between.folder, set=["train.steps=4", "rewards.vowels.weight=2", "method.temperature=0.5"])
    assert runner.answers[0].text.startswith("Rewards v2. From step 3")
    assert 2 in session.checkpoints.steps()
    assert tiller.history(session.folder) == tiller.history(between.folder)


@pytest.mark.slow
def test_a_failing_reward_pauses_and_its_fix_is_tried_on_the_groups_that_failed(start, straight, tiller):
    failing = VOWELS + (
        "plain = vowels\n"
        "def vowels(completions, trainer_state):\n"
        "    assert trainer_state.global_step != 2, 'third step'\n"
        "    return [plain(each, '') for each in completions]\n"
    )
    session, runner = start(code=failing)
    reach(session, RunState.PAUSED, 2)
    assert "third step" in session.status().reason
    runner.send(Edit(code={"rewards.py": failing + "# still broken\n"}))
    runner.send(Edit(code={"rewards.py": VOWELS}))
    runner.send(Resume())
    reach(session, RunState.FINISHED, 4)
    assert [answer.accepted for answer in runner.answers] == [False, True]
    assert [row["loss"] for row in session.metrics.rows()] == [row["loss"] for row in straight[0]]


@pytest.mark.slow
def test_a_finished_run_can_be_extended(start):
    session, runner = start()
    reach(session, RunState.FINISHED, 4)
    runner.send(Edit({"train.steps": 5}))
    runner.send(Resume())
    reach(session, RunState.FINISHED, 5)
    assert [row["step"] for row in session.evaluations.rows()] == [0, 2, 4, 5]


def test_only_one_process_writes_a_session(start, tiller):
    session, _ = start(Pause())
    reach(session, RunState.PAUSED, 2)
    with pytest.raises(InputError, match="in use"), Writer(session):
        pass
    assert "Attached" in tiller("resume", session.folder).stdout
    assert [entry["event"] for entry in session.entries].count("started") == 1


def test_uncollected_progress_does_not_pile_up():
    mailbox = Mailbox()
    for size in range(100):
        mailbox.put(GroupsUpdated([None] * size))
    assert mailbox.collect() == [GroupsUpdated([None] * 99)]
    assert mailbox.collect() == []


@pytest.mark.slow
def test_a_question_in_the_middle_of_a_step_leaves_the_run_as_it_would_have_been(start, straight, tiller):
    session, runner = start(Pause())
    reach(session, RunState.PAUSED, 2)
    for question in (Question("say 1?"), Question("say 1?", attempt=1), Question("say", "absent.png"), Question(" ")):
        runner.send(question)
        wait_until(lambda asked=question: any(getattr(event, "question", None) == asked for event in runner.seen))
    first, again, pictured, blank = (event for event in runner.seen if isinstance(event, Answered))
    now, at_start = first.rollouts
    assert now.logprobs != at_start.logprobs
    assert again.rollouts[0].token_ids != now.token_ids
    assert ("absent.png" in pictured.error, "needs some text" in blank.error) == (True, True)
    assert session.status().state is RunState.PAUSED
    runner.send(Resume())
    reach(session, RunState.FINISHED, 4)
    assert tiller.history(session.folder) == straight
