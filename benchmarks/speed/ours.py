"""Tiller's side: a whole session, with its logs, checkpoints and reward process."""

from functools import partial
from pathlib import Path
from typing import get_args

from benchmarks.speed import works
from benchmarks.speed.measuring import Trial, measure
from engine.settings import Settings
from engine.settings.keys import Document
from engine.settings.loading import validate
from engine.settings.tables import FastPath
from sessions.link.messages import StepFinished
from sessions.running.runner import Runner
from sessions.store.writer import create_session


def settings_of(trial: Trial, fast_paths: list[str] | None = None) -> Settings:
    work, samples = trial.work, trial.work.method == "grpo"
    sampling = {"num_generations": work.generations, "max_completion_length": work.completion_tokens}
    reward = {"name": "constant" if work.ties else "by_place", "file": str(Path(works.__file__).resolve())}
    document: Document = {
        "model": {"name": work.model, "dtype": trial.dtype},
        "lora": {"rank": works.RANK, "alpha": works.RANK, "vision": work.vision_lora},
        "data": {"source": str(trial.rows), "holdout": 0, "image_splitting": False},
        "method": {"name": work.method}
        | (sampling | {"beta": work.beta, "temperature": works.TEMPERATURE} if samples else {}),
        "train": {
            "steps": trial.steps,
            "batch_size": work.batch_size,
            "learning_rate": works.LEARNING_RATE,
            "eval_every": 0,
            "fast_paths": fast_paths,
        }
        | ({"memory_budget_mb": work.memory_budget_mb} if work.memory_budget_mb else {}),
        "rewards": [reward] if samples else [],
    }
    return validate(document)


def run_tiller(trial: Trial, fast_paths: list[str] | None = None) -> None:
    session = create_session(settings_of(trial, fast_paths), trial.rows.with_name("run"))
    runner, ended = Runner(session, attended=False), False
    runner.start()
    while not ended:
        ended = runner.wait(0.01)
        for event in runner.events.collect():
            if isinstance(event, StepFinished):
                groups = session.groups(event.metrics["step"])
                trial.step_done(sum(len(rollout.token_ids) for group in groups for rollout in group.rollouts))
                trial.phases.append(event.metrics.get("seconds_by_phase", {}))
    if runner.error:
        raise runner.error


if __name__ == "__main__":
    portable = [path for path in get_args(FastPath) if path != "cpu_math"]
    measure({works.TILLER: run_tiller, works.WITHOUT_CPU_MATH: partial(run_tiller, fast_paths=portable)})
