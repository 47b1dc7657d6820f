"""How often a judge ranks the right reply above the wrong one: `python -m benchmarks.judging MODEL [--url URL]`.

The pairs in `judged_pairs.jsonl` are model-written and model-labelled.
"""

import argparse
import json
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.rewards.scorer import Scorer
from engine.settings.loading import validate

PAIRS = Path(__file__).with_name("judged_pairs.jsonl")
_CORRECT, _MATCHES = "Is the assistant's answer correct?", "Does the assistant give the right answer?"
# By name: the kind of pairs, and the judge's options.
TRIALS: dict[str, tuple[str, dict[str, Any]]] = {
    "facts": ("facts", {"rubric": _CORRECT}),
    "sums": ("sums", {"rubric": _CORRECT}),
    "manners": ("manners", {"rubric": "Is the assistant polite?"}),
    "facts_with_answer": ("facts", {"rubric": _MATCHES, "show_answer": True}),
    "sums_with_answer": ("sums", {"rubric": _MATCHES, "show_answer": True}),
}


def groups_of(kind: str) -> list[Group]:
    rows = [row for row in map(json.loads, PAIRS.read_text().splitlines()) if row["kind"] == kind]
    pairs = ([Rollout(row[side], [], [], "stop") for side in ("right", "wrong")] for row in rows)
    return [
        Group(1, 0, row["prompt"], row.get("answer"), None, {}, pair) for row, pair in zip(rows, pairs, strict=True)
    ]


def agreement(model: str, url: str | None, names: list[str]) -> dict[str, dict[str, float]]:
    """A tie, or a verdict that cannot be read, counts against the judge."""
    judges = [{"name": name, "function": "judge", "model": model, "url": url, **TRIALS[name][1]} for name in names]
    document = {"model": {"name": model}, "data": {"source": "none"}, "method": {"name": "grpo"}, "rewards": judges}
    settings, figures = validate(document), {}
    with closing(Scorer(settings)) as scorer:
        for judge in settings.judges:
            scorer.judges.prepare(judge, Control())
            started = time.perf_counter()
            scores = scorer.scores_by(judge, groups_of(TRIALS[judge.name][0]), Control())
            pairs = zip(scores[::2], scores[1::2], strict=True)
            read = [(right, wrong) for right, wrong in pairs if right is not None and wrong is not None]
            figures[judge.name] = {
                "pairs": len(scores) // 2,
                "ranked_right": sum(right > wrong for right, wrong in read),
                "either_side_of_half": sum(right > 0.5 > wrong for right, wrong in read),
                "unreadable_verdicts": scores.count(None),
                "seconds_per_verdict": round((time.perf_counter() - started) / len(scores), 2),
            }
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--url")
    parser.add_argument("--only", nargs="+", choices=list(TRIALS), default=list(TRIALS))
    given = parser.parse_args()
    for name, each in agreement(given.model, given.url, given.only).items():
        print(name, json.dumps(each))
