"""Checks an edit, and tries it on stored rollouts, before it may change a run."""

import contextlib
from dataclasses import dataclass

from engine.core.commands import assignment, command
from engine.core.control import Control
from engine.core.declaration import Change
from engine.core.errors import InputError, Message, RewardError
from engine.core.events import Notice
from engine.core.records import Group, Rollout
from engine.data.curriculum.bandit import check_target
from engine.methods.metrics import mean_of_known
from engine.rewards.transitions import scorer_for
from engine.settings import Settings
from engine.settings.keys import Changes, change_needed, differences
from engine.settings.loading import changed
from sessions.editing.inputs import is_relocation
from sessions.editing.outside_edits import hand_edits, written_settings
from sessions.editing.pins import check_pins, describe_pins
from sessions.store.recovery import recovery_step
from sessions.store.revisions import Edit, Proposal, propose, with_reward_folder
from sessions.store.reward_code import as_folder, note_as_run
from sessions.store.session import Session
from sessions.store.sweep import Sweep
from sessions.store.writer import Writer

_TRIAL_STEPS = 2


@dataclass(frozen=True)
class CheckedEdit:
    proposal: Proposal
    summary: str


def check_edit(
    session: Session,
    edit: Edit,
    control: Control,
    unfinished: list[Group] | None = None,
    allowed: Change = Change.LIVE,
    done: int | None = None,
) -> CheckedEdit | None:
    """None if the edit changes nothing. `unfinished` are groups of the step in hand, to try it on as well.

    `done` is the step that the run will go on from, if not its last.
    """
    done, old = session.steps_done if done is None else done, session.revision
    # After a crash the journal may hold edits for steps that are yet to be redone. This one follows them.
    proposal = propose(old, session.reward_code(), edit, max(done + 1, old.first_step))
    if proposal and session.training_rows and not any(key.startswith("data.") for key in proposal.changes):
        train = proposal.revision.settings.train
        if train.epochs:
            edit |= Edit({"train.epochs": None, "train.steps": train.steps_for(session.training_rows)})
            proposal = propose(old, session.reward_code(), edit, proposal.revision.first_step)
    if proposal is None:
        return None
    revision = proposal.revision
    _check_allowed(session, proposal, allowed, done)
    same_data = revision.settings.data == old.settings.data
    if same_data and (last := session.metrics.last()):
        check_target(revision.settings.curriculum, list(last.get("buckets", ())))
    described = proposal.describe() or "no change to the rewards"
    summary: str = Message("From step {step}: {changes}.", step=revision.first_step, changes=described)
    if revision.reward_version != old.reward_version and revision.settings.reward_names:
        recent = [session.groups(step) for step in range(done, max(done - _TRIAL_STEPS, 0), -1)]
        is_comparable = same_data and old.settings.method.needs.rewards
        batches = [batch for batch in [unfinished, *recent] if batch and is_comparable]
        with as_folder(proposal.code) as folder:
            tried = with_reward_folder(session.with_verdicts(revision.settings), folder)
            outcome = _try_rewards(tried, session.training_rows, batches, control)
        note_as_run(proposal.code)
        broken = describe_pins(check_pins(session, revision.settings, proposal.code, control))
        summary = " ".join([f"Rewards v{revision.reward_version}.", summary, outcome, *broken[:1]])
    return CheckedEdit(proposal, summary)


def reopen(writer: Writer, edit: Edit, control: Control) -> CheckedEdit | None:
    """Ready a stored session to go on: recover it, and apply its hand edits together with `edit`.

    Nothing is changed until the edit is accepted.
    """
    session = writer.session
    edit, step = hand_edits(session) | edit, recovery_step(session)
    checked = check_edit(session, edit, control, done=step or 0) if edit else None
    for note in [*writer.recover(step), *(writer.commit(checked.proposal) if checked else [])]:
        control.emit(Notice(note))
    return checked


def commit_live(writer: Writer, proposal: Proposal, control: Control) -> None:
    """What was typed into `session.toml` meanwhile stays there for the next resume, or else is set aside."""
    session, shown = writer.session, None
    with contextlib.suppress(InputError):
        typed = differences(session.settings, written_settings(session))
        if typed.keys().isdisjoint(proposal.changes):
            shown = changed(proposal.revision.settings, typed)
    notes = [] if shown else [writer.keep(session.toml_path)]
    for note in notes + writer.commit(proposal, shown=shown):
        control.emit(Notice(note))


def check_not_varied(sweep: Sweep, changes: Changes) -> None:
    if key := next((key for key in changes if key in sweep.varied or key.partition(".")[0] == "sweep"), None):
        raise InputError(
            f"{key}: that is what {sweep.name} varies. Change it in one of its runs, or start a new sweep."
        )


def check_answers_are_there(settings: Settings, groups: list[Group]) -> None:
    for reward in settings.rewards:
        if reward.needs_answer and any(group.answer is None for group in groups):
            raise InputError(f"Reward '{reward.name}' compares with an answer, and this data has rows with none.")


def _check_allowed(session: Session, proposal: Proposal, allowed: Change, done: int) -> None:
    fits = session.settings.method.shares_checkpoints_with(type(proposal.revision.settings.method))
    for key, value in proposal.changes.items() if fits else [("method.name", None)]:
        if is_relocation(session, key, value):
            continue
        if change_needed(key) is Change.NEW_RUN or not fits:
            raise InputError(
                f"{key} cannot change, even in a fork: the checkpoints would not fit. "
                "Put it back as it was, or start a new run with `tiller run`."
            )
        if change_needed(key) > allowed:
            raise InputError(
                f"{key} cannot change in a run that has begun. Put it back as it was, and fork: "
                + command("tiller", "fork", session.folder, "--set", assignment(key, value))
            )
    if proposal.revision.settings.train.steps < done and not proposal.revision.settings.train.epochs:
        raise InputError(f"train.steps: {done} are already done. To go back, use `tiller fork`.")


def _try_rewards(settings: Settings, rows: int, batches: list[list[Group]], control: Control) -> str:
    groups = [group for batch in batches for group in batch]
    check_answers_are_there(settings, groups)
    scorer = scorer_for(settings, rows)
    try:
        scorer.load(control)
        rescored = [group for batch in batches for group in scorer.rescore(batch, control)]
    except RewardError as error:
        raise InputError(f"{error} The edit was not applied.") from error
    finally:
        scorer.close()
    before, after = ([each for group in side for each in group.rollouts] for side in (groups, rescored))
    return _describe_trial(list(zip(before, after, strict=True)))


def _describe_trial(pairs: list[tuple[Rollout, Rollout]]) -> str:
    """Each is a rollout as it was scored, and as the edit scores it."""
    totals = [(old.counted_reward, new.counted_reward) for old, new in pairs if "diverged" not in new.episode]
    sentences = ["There were no scored rollouts to compare on."]
    if totals:
        before, after = zip(*totals, strict=True)
        means = ["n/a" if (mean := mean_of_known(side)) is None else f"{mean:.2f}" for side in (before, after)]
        sentences = [f"On the last {len(totals)} rollouts, mean reward {means[0]} → {means[1]}."]
        if None in before + after:
            sentences.append(f"Unscored, and left out of the means: {before.count(None)} → {after.count(None)}.")
    if diverged := len(pairs) - len(totals):
        sentences.append(f"Left out, since their replay differs from their stored turns: {diverged}.")
    return " ".join(sentences)
