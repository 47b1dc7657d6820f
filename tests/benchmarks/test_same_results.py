from pathlib import Path

from benchmarks.same_results import differences
from tests.builders.text import write_rows


def test_times_may_differ_and_nothing_else(tmp_path):
    for side, (seconds, loss) in {"first": (1.0, 0.5), "second": (2.0, 0.5000001)}.items():
        (tmp_path / side / "run").mkdir(parents=True)
        write_rows(tmp_path / side / "run" / "metrics.jsonl", [{"step": 1, "seconds": seconds}])
        write_rows(tmp_path / side / "run" / "evaluations.jsonl", [{"loss": loss}])
    write_rows(tmp_path / "first" / "run" / "events.jsonl", ["prompt"])
    assert differences(tmp_path / "first", tmp_path / "second") == [
        Path("run/evaluations.jsonl"),
        Path("run/events.jsonl"),
    ]
