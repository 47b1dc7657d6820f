"""Moves a session forward one piece of work at a time, keeping the trainer and the disk in agreement."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.control import Control, HeldOutKeeper
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.core.records import Metrics, Question, Rollout
from engine.core.state import State
from engine.trainer import Answering, Build, Trainer
from sessions.diagnoses.findings import Finding, Onsets
from sessions.editing.chains import take_up_earlier_runs
from sessions.editing.inputs import check_inputs
from sessions.editing.partitions import with_partition
from sessions.link.messages import Diagnosed, Evaluated, StepFinished
from sessions.results import model_card
from sessions.running.stopwatch import Stopwatch
from sessions.store.revisions import Edit, Revision, propose
from sessions.store.reward_code import note_as_run, read_folder
from sessions.store.scores import best_step
from sessions.store.trust import note_as_trusted
from sessions.store.writer import Writer
from sessions.tracking.reporters import Reporters


class Progression:
    """`clock` gives seconds, and stands still while the run is paused."""

    def __init__(self, writer: Writer, control: Control, clock: Callable[[], float], build: Build) -> None:
        self._build = build
        self._writer, self._session, self._control, self._clock = writer, writer.session, control, clock
        self.steps_done = self._session.steps_done
        self._evaluated_step = self._session.evaluations.last_step()
        self._has_held_out = True
        self._trainer: Trainer | None = None
        self._configured: Revision | None = None
        self._last_whole_state: State | None = None
        self._saved_at = clock()
        self._onsets, self._reporters = Onsets(), Reporters(self._session, control)
        self._onsets.catch_up(self._session)
        self._proved_stuck: Finding | None = None

    @property
    def is_loaded(self) -> bool:
        return self._last_whole_state is not None

    @property
    def is_finished(self) -> bool:
        return self._has_trained and not self._evaluation_due() and not self._export_due()

    @property
    def _has_trained(self) -> bool:
        train = self._session.settings.train
        return self.steps_done >= train.steps and not train.epochs

    @property
    def _revision(self) -> Revision:
        """Looking it up for each step is also what replays, after a crash, the edits made since the checkpoint."""
        return self._session.revision_at(self.steps_done + 1)

    def advance(self) -> bool:
        """Load, evaluate, export or train, whichever is due. True if that completed a step."""
        if self._trainer is None:
            self._load(self._control)
            return False
        trainer = self._ready(self._control)
        self._reporters.look()
        if self._evaluation_due():
            self._evaluate(trainer, self._control)
        elif self._export_due():
            self._export(trainer)
        else:
            self._step(trainer)
            return True
        return False

    def has_just_proved_stuck(self) -> Finding | None:
        """Once, after the step at which that has lasted. A run that is resumed from there goes on."""
        finding, self._proved_stuck = self._proved_stuck, None
        return finding

    def answer(self, question: Question, control: Control) -> list[Rollout]:
        """Between steps only."""
        trainer, method = self._ready(control), self._revision.settings.method
        if not (method.writes and isinstance(trainer, Answering)):
            raise InputError(f"What {method.name} trains does not answer prompts.")
        return trainer.answer(question, control)

    def evaluate_now(self, control: Control) -> None:
        """Between steps only. The same step would give the same completions again."""
        if self._evaluated_step != self.steps_done:
            self._evaluate(self._ready(control), control)
            self._reporters.look()
        elif figures := self._session.evaluations.last():
            control.emit(Evaluated(self._session.with_success(figures)))

    def abandon_step(self) -> None:
        """Go back to the end of the last whole step."""
        if self._trainer and self._last_whole_state:
            self._trainer.restore(self._last_whole_state)
        self._writer.drop_after(self.steps_done)

    def checkpoint(self) -> None:
        """Save the last whole step. A step in hand is not disturbed."""
        if self._last_whole_state:
            self._writer.checkpoint(self.steps_done, self._last_whole_state)
            self._saved_at = self._clock()

    def close(self) -> None:
        if self._trainer:
            self._trainer.close()
        self._trainer = self._last_whole_state = None
        self._reporters.close()

    def _ready(self, control: Control) -> Trainer:
        if self._trainer is None:
            return self._load(control)
        if (revision := self._revision) != self._configured:
            self._trainer.configure(self._session.engine_settings(revision))
            self._configured = revision
        return self._trainer

    def _diagnose(self, row: Metrics, is_evaluation: bool) -> None:
        for finding in self._onsets.add(row, is_evaluation):
            self._control.emit(Diagnosed(row["step"], finding))

    def _load(self, control: Control) -> Trainer:
        take_up_earlier_runs(self._writer, self._control)
        revision = self._revision
        control.emit(Progress("starting MLX"))
        note_as_run(read_folder(self._session.reward_folder(revision.reward_version)))
        trainer = self._build(with_partition(self._session, self._session.engine_settings(revision)), control)
        try:
            check_inputs(self._writer, trainer, control)
            note_as_trusted(self._session.engine_settings(revision))
            self._count_steps()
            if self._session.checkpoints.steps():
                trainer.restore(self._session.checkpoints.load(self.steps_done))
        except BaseException:
            trainer.close()
            raise
        self._trainer, self._configured, self._last_whole_state = trainer, revision, trainer.state()
        self.checkpoint()
        return trainer

    def _count_steps(self) -> None:
        """`train.epochs` becomes `train.steps`, now that the rows have been counted."""
        session, revision, train = self._session, self._session.revision, self._session.settings.train
        if train.epochs:
            steps = max(self.steps_done, train.steps_for(session.training_rows))
            proposal = propose(revision, session.reward_code(), Edit({"train.steps": steps}), revision.first_step)
            assert proposal
            self._writer.commit(proposal)
            self._control.emit(
                Notice(f"train.epochs = {train.epochs:g} is {steps} steps, over {session.training_rows} rows.")
            )

    def _evaluation_due(self) -> bool:
        train, step = self._revision.settings.train, self.steps_done
        return train.evaluates_after(step) and self._has_held_out and self._evaluated_step != step

    def _export_due(self) -> bool:
        return self._has_trained and self._session.settings.train.save_adapter and not self._session.has_saved_adapter()

    def _export(self, trainer: Trainer) -> None:
        self.checkpoint()
        self._control.emit(Progress("saving the adapter"))
        self._writer.save_adapter(trainer, {model_card.FILE: model_card.model_card(self._session, self.steps_done)})
        self._control.emit(Notice(f"Saved the adapter in {self._session.adapter_folder}."))

    def _evaluate(self, trainer: Trainer, control: Control) -> None:
        version = self._revision.reward_version
        figures = trainer.evaluate(keeper := HeldOutKeeper(control))
        if figures is None:
            self._has_held_out = False
            self._control.emit(Notice("There are no held-out rows, so there is no evaluation. See data.holdout."))
            return
        row = {"step": self.steps_done, **figures, "reward_version": version}
        self._writer.append_evaluation(row, [replace(each, reward_version=version) for each in keeper.groups])
        self._evaluated_step = self.steps_done
        self._control.emit(Evaluated(row))
        self._diagnose(row, is_evaluation=True)
        if best_step(self._session, self.steps_done) == self.steps_done:
            self.checkpoint()

    def _step(self, trainer: Trainer) -> None:
        from engine.host.device import peak_memory_bytes  # Loads MLX.

        revision = self._revision
        step, started, version = self.steps_done + 1, self._clock(), revision.reward_version
        result = trainer.step(stopwatch := Stopwatch(self._control, self._clock))
        metrics = {
            "step": step,
            "seconds": self._clock() - started,
            **({"seconds_by_phase": stopwatch.stop()} if revision.settings.method.needs.model else {}),
            **result.metrics,
            "reward_version": version,
        }
        self._writer.append_step(metrics, [replace(group, reward_version=version) for group in result.groups])
        self.steps_done, self._last_whole_state = step, trainer.state()
        self._control.emit(StepFinished(metrics, peak_memory_bytes()))
        self._diagnose(metrics, is_evaluation=False)
        self._proved_stuck = self._onsets.watch.has_just_proved_stuck()
        every, minutes = revision.settings.train.checkpoint_every, revision.settings.train.checkpoint_minutes
        if (every and step % every == 0) or (minutes and self._clock() - self._saved_at >= 60 * minutes):
            self.checkpoint()
