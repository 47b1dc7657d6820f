import pytest

from sessions.store.checkpoints import steps_to_keep
from sessions.store.logs import StepLog

ROWS = [{"step": step, "text": "é\n" * size} for step, size in [(1, 0), (1, 3), (2, 1), (4, 9), (4, 0), (5, 2)]]


def test_a_log_cut_at_any_byte_gives_its_whole_rows(tmp_path):
    log = StepLog(tmp_path / "log")
    log.append(ROWS)
    content = log.path.read_bytes()
    for size in range(len(content) + 1):
        log.path.write_bytes(content[:size])
        whole = ROWS[: content[:size].count(b"\n")]
        assert list(log.rows()) == whole
        assert log.last() == (whole[-1] if whole else None)
        assert list(log.at(4)) == [row for row in whole if row["step"] == 4]
        log.drop_after(4)
        log.append([{"step": 9}])
        assert list(log.rows()) == [row for row in whole if row["step"] <= 4] + [{"step": 9}]


@pytest.mark.parametrize("step", range(7))
def test_steps_are_found_among_rows_longer_than_a_block(tmp_path, step):
    rows = [row | {"text": row["text"] * 9000} for row in ROWS]
    log = StepLog(tmp_path / "log")
    log.append(rows)
    log.copy_through(step, tmp_path / "copy")
    assert list(log.at(step)) == [row for row in rows if row["step"] == step]
    assert list(StepLog(tmp_path / "copy").rows()) == [row for row in rows if row["step"] <= step]


def test_old_checkpoints_thin_out_exponentially():
    kept = []
    for step in range(0, 10_001, 10):
        kept = sorted(steps_to_keep([*kept, step], pinned=[330]))
    assert {0, 330, 9960, 9970, 9980, 9990, 10_000} <= set(kept)
    assert len(kept) <= 16
    for age in (100, 400, 1600):
        assert any(age <= 10_000 - step < 4 * age for step in kept)


@pytest.mark.parametrize("count", [0, 1, 7, 1000])
def test_samples_are_spread_from_a_step_on_and_none_comes_twice(tmp_path, count):
    (log := StepLog(tmp_path / "log")).append({"step": step} for step in range(1, count + 1))
    steps = [row["step"] for rows in log.samples(3, 40, 5) for row in rows]
    assert steps == sorted(set(steps))
    assert (
        steps == list(range(3, count + 1)) if count < 40 else (steps[0], len(steps), steps[-1] > 970) == (3, 200, True)
    )


def test_a_secret_in_a_row_of_the_data_is_not_logged(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", key := 'made-up "9f3a7c1e"')
    (log := StepLog(tmp_path / "rollouts.jsonl")).append([{"step": 1, "columns": {"auth": (f"Bearer {key}",)}}])
    assert log.last() == {"step": 1, "columns": {"auth": ["Bearer $GRADER_KEY"]}}
