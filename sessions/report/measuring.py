"""Evaluates every stage on the same rows with the same random numbers, and never the same thing twice."""

import hashlib
import json
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from engine.core.control import Control, HeldOutKeeper
from engine.core.errors import InputError, Message
from engine.core.events import Event, ImageShown, Progress
from engine.core.records import Group
from engine.core.user_code import collect
from engine.data.dataset import Dataset
from engine.host.secrets import without_secrets
from engine.settings import Settings
from engine.trainer import Trainer, build_trainer
from sessions.compare.figures import Measurement
from sessions.report.stages import Stage
from sessions.store.atomic import write_file
from sessions.store.reward_code import digest
from sessions.store.session import Session

# In a session: what reports have sampled, with its images. It can be deleted.
CACHE = "reports"


class Measurer:
    """It takes what the run stored, or what an earlier report cached, before it loads a model."""

    def __init__(self, session: Session, dataset: Dataset, control: Control) -> None:
        self._session, self._dataset, self._control = session, dataset, control
        self._folder = session.folder / CACHE

    def measure(self, stages: list[Stage], terms: list[Settings]) -> list[list[Measurement]]:
        """Of each stage under each of the `terms`, which differ in how they sample. Stages come in their order."""
        # A live run may prune a checkpoint meanwhile, so each is opened now.
        states = [
            each.owner.checkpoints.load(each.checkpoint) if each.owner and each.checkpoint else None for each in stages
        ]
        files = [[self._file(stage, each) for each in terms] for stage in stages]
        results: list[list[Measurement]] = [[] for _ in terms]
        loaded, trainer = None, None
        with ExitStack() as stack:
            for stage, state, own_files in zip(stages, states, files, strict=True):
                for settings, file, result in zip(terms, own_files, results, strict=True):
                    if not (measurement := self._stored(stage, settings) or _read(file)):
                        own = stage.in_place_of_model(settings)
                        name = stage.name if stage.step is None else f"{stage.name} {stage.step}"
                        self._control.emit(Progress(Message("evaluating {name}", name=name)))
                        if not trainer or loaded != (own.model, own.lora):
                            stack.close()
                            trainer = None  # Its model is freed before the next one loads.
                            trainer = stack.enter_context(closing(build_trainer(own, self._control)))
                            loaded = own.model, own.lora
                        trainer.configure(own)
                        if state:
                            trainer.restore(state)
                        measurement = self._evaluate(trainer, file)
                    result.append(measurement)
        return results

    def _evaluate(self, trainer: Trainer, file: Path) -> Measurement:
        keeper = _ImageKeeper(self._control, self._folder)
        if (figures := trainer.evaluate(keeper)) is None:
            raise InputError("Every held-out row is too long for the model. Give others with --data FILE.")
        groups = [
            replace(
                group, model_input="", rollouts=[replace(each, logprobs=[], token_texts=[]) for each in group.rollouts]
            )
            for group in keeper.groups
        ]
        kept = {"groups": [group.to_json() for group in groups], "skipped_rows": figures["skipped_rows"]}
        with suppress(OSError):  # The session may be someone else's.
            write_file(file, json.dumps(without_secrets(kept)).encode())
        return Measurement(groups, figures["skipped_rows"])

    def _file(self, stage: Stage, settings: Settings) -> Path:
        own = stage.in_place_of_model(settings)
        identity = [version("mlx-tiller"), own.model, own.lora, own.commits, _terms(own), stage.checkpoint]
        identity += [self._dataset.fingerprints, self._dataset.held_out.digest]
        identity += [digest(collect(Path(file), include)) for file, include in own.code_files.values()]
        if stage.owner and stage.checkpoint:
            identity.append(stage.owner.checkpoints.identity(stage.checkpoint))
        return self._folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"

    def _stored(self, stage: Stage, settings: Settings) -> Measurement | None:
        """The run's own evaluation at that step, if it had the same rows, rewards and sampling."""
        session, step = self._session, stage.checkpoint
        if stage.owner is not session or not (rows := list(session.evaluations.at(step))):
            return None
        figures, revision, groups = rows[-1], session.revision_at(step), session.held_out_groups(step)
        data = [each for entry in session.entries if (each := entry.get("digests", {}).get("data.source"))]
        is_same = (
            _terms(session.engine_settings(revision)) == _terms(settings)
            and figures.get("reward_version") == revision.reward_version
            and figures.get("prompts") == self._dataset.held_out.digest
            and all(each == self._dataset.fingerprints for each in data)
            and len(groups) + figures["skipped_rows"] == len(self._dataset.held_out.indices)
        )
        if is_same and settings.scores_held_out:
            is_same = all(len(group.rollouts) == settings.train.eval_samples for group in groups)
        return Measurement(groups, figures["skipped_rows"]) if is_same and groups else None


class _ImageKeeper(HeldOutKeeper):
    def __init__(self, control: Control, folder: Path) -> None:
        super().__init__(control)
        self._folder = folder

    def emit(self, event: Event) -> None:
        if isinstance(event, ImageShown):
            with suppress(OSError):
                write_file(self._folder / event.name, event.content)
        else:
            super().emit(event)


def _terms(settings: Settings) -> list[object]:
    """All that an evaluation depends on, but for the model. The paths of the reward files hold their version."""
    train, sampling = settings.train, settings.evaluation_sampling
    drawing = sampling and replace(sampling, copies=1), settings.evaluation_temperature, train.eval_max_length
    scoring = settings.rewards, settings.reward_weights, settings.reward_model
    loss = None if settings.method.scores_samples else settings.method
    return [settings.seed, settings.data, settings.environment, train.eval_samples, drawing, scoring, loss]


def _read(file: Path) -> Measurement | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(file.read_bytes())
        return Measurement([Group.from_json(group) for group in kept["groups"]], kept["skipped_rows"])
    return None
