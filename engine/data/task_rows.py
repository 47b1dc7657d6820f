"""The rows of the library's tasks."""

from collections.abc import Iterable
from typing import Any

from engine.core.control import Control
from engine.data.formats.text_formats import Row, Rows
from engine.library.catalogue import generated
from engine.settings.data import OneSource

# It is short, since every row pays for it.
ANSWER_FORMAT = "Give only the answer, or reason first and then put it in <answer></answer>."


def draw_problems(sources: Iterable[OneSource], control: Control) -> list[dict[str, Any]]:
    """Of those that are tasks. They are stored, so each is drawn only once."""
    requests = [
        {"name": data.task, "options": data.options or {}, "levels": data.levels and sorted(set(data.levels))}
        | {"problems": data.problems, "held_out": data.holdout, "shots": data.shots or 0, "tasks": data.task_count}
        for data in sources
        if data.task
    ]
    return generated("draw", requests, "making the problems", control) if requests else []


def task_splits(data: OneSource, control: Control) -> dict[str, Rows]:
    [drawn] = draw_problems([data], control)
    shots: list[Row] = []
    for shot in drawn["shots"]:
        # At weight 0, `sft` does not learn the examples by heart.
        shots += [_asking(shot), {"role": "assistant", "content": shot["answer"], "weight": 0}]

    def row(problem: dict[str, Any]) -> Row:
        return {
            "prompt": [*shots, _asking(problem)] if shots else problem["question"],
            "system": ANSWER_FORMAT if data.system is None else data.system,
            "bucket": f"level-{problem['level']}",
            **{column: problem[column] for column in ("answer", "task", "level", "metadata")},
        }

    return {split: list(map(row, drawn[split])) for split in ("train", "test")}


def _asking(problem: dict[str, Any]) -> Row:
    return {"role": "user", "content": problem["question"]}
