import pytest

from engine.core.errors import TillerError
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.editing.starting import create_run
from sessions.running.queue import RunQueue
from sessions.store.session import RunState, Status
from sessions.store.writer import Writer


@pytest.fixture
def sweep(tmp_path):
    return create_run(load_settings(find_toml("gspo-lab"), {"sweep.seed": [0, 1, 2]}), tmp_path / "sweep")


def test_it_goes_past_a_failure_until_that_is_mended(sweep):
    queue, error = RunQueue(sweep), TillerError("broken")
    queue.record(first := queue.next(), error)
    assert (queue.next().name, queue.failures) == ("sweep/seed-1", {"sweep/seed-0": error})
    queue.record(first, None)
    assert (queue.next().name, queue.failures) == ("sweep/seed-0", {})


def test_joining_a_live_sweep_keeps_its_failures_and_loses_no_run_that_was_never_tried(sweep):
    failed, _, live = sweep.sessions
    with Writer(failed) as writer:
        writer.record_status("stopped", 0, Status(RunState.FAILED, "broken"))
    with Writer(live):
        queue = RunQueue(sweep)
        assert queue.next().name == "sweep/seed-2"
    assert queue.next().name == "sweep/seed-1"
    assert {name: str(error) for name, error in queue.failures.items()} == {"sweep/seed-0": "broken"}
    assert RunQueue(sweep).next().name == "sweep/seed-0"
