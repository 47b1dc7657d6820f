import json
import shutil
import zipfile

import pytest

import tiller as api
from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.host.home import home
from sessions.editing.fork import fork_session
from sessions.editing.pruning import bytes_freed
from sessions.store.home import remember
from sessions.store.session import Session
from sessions.store.writer import Writer
from tests.builders.text import new_session, write_project, write_rows
from tiller.api.arguments import rows_as_file

MAP = "def prepare(row):\n    return {'prompt': row['prompt'] + '%s'}\n"


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    return train_once(
        lambda folder: write_project(folder, chat_model, {"train.checkpoint_every": 1, "curriculum": None})
    )


@pytest.fixture
def run(trained):
    """Its checkpoints are of steps 0 to 4, and that of step 2 is the best."""
    session = Session(trained())
    rows = [row | {"reward": 9.0 * (row["step"] == 2)} for row in session.evaluations.rows()]
    write_rows(session.evaluations.path, rows)
    return session


def test_it_asks_and_then_keeps_the_last_and_the_best(tiller, run, tmp_path):
    said = tiller("prune", typed="n\n", status=1).output
    assert "run: drops steps 0, 1, 3, and keeps 2 (best), 4 (last)" in said
    freed = bytes_freed([run.checkpoints.path(step) for step in (0, 1, 3)])
    assert api.prune("run")["freed"] == freed > 0
    assert run.checkpoints.steps() == [0, 1, 2, 3, 4]
    tiller("prune", "run", "-y")
    assert run.checkpoints.steps() == [2, 4]
    assert "nothing to drop" in tiller("prune").output

    assert tiller.json("export", "run", "--step", "best", "--to", tmp_path / "out")[0]["step"] == 2
    assert {row["step"] for row in api.open("run").rollouts("best")} == {2}
    assert api.open("run").fork("best").step == 2
    assert "whole number or best" in tiller("eval", "run", "--step", "top", status=2).output
    assert api.open("run").resume({"train.steps": 5}, progress=False).step == 5


def test_live_runs_fork_points_and_the_last_whole_checkpoint_stay(tiller, run, tmp_path):
    fork = fork_session(run, 3, tmp_path / "fork", {}, Control())
    assert api.prune("fork")["freed"] == 0  # Its parent has the same files.
    with Writer(fork):
        assert "fork is left as it is: it is live" in tiller("prune", "fork", "-y").output
    api.open("fork").resume(progress=False)
    run.checkpoints.files(4)[1].write_text("torn")
    tiller("prune", "-y")
    assert run.checkpoints.steps() == [2, 3, 4]
    assert {3, 4} <= set(fork.checkpoints.steps()) <= {2, 3, 4}


def test_only_the_caches_that_no_session_uses_are_dropped(tiller, tmp_path, chat_model):
    def session_with_caches(name):
        rows = [{"prompt": f"{name} {n}", "answer": "a"} for n in range(9)]
        (tmp_path / f"{name}.py").write_text(MAP % name)
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("test.jsonl", json.dumps({"prompt": name, "answer": "a"}))
        changes = {"data.source": rows_as_file(rows), "data.map": f"../{name}.py:prepare", "curriculum": None}
        changes |= {"data.holdout": None, "data.eval_source": f"../{name}.zip"}
        session = new_session(tmp_path / name, chat_model, changes)
        load_dataset(session.engine_settings(session.revision).data, Control())
        return session

    def cached():
        return {path for folder in ("mapped", "datasets", "downloads/archives") for path in (home() / folder).iterdir()}

    kept = session_with_caches("kept")
    moved = new_session(tmp_path / "moved", chat_model, {"data.source": rows_as_file([{"prompt": "only here"}])})
    shutil.move(moved.folder, tmp_path / "unknown")
    needed, removed = cached(), session_with_caches("removed")
    tiller("rm", removed.folder, "-y")
    assert len(cached() - needed) == 8

    (disk := tmp_path / "disk").mkdir()
    remember(Session(shutil.copytree(kept.folder, disk / "copy")))
    disk.rename(tmp_path / "unmounted")
    assert api.prune()["caches"] == []
    (tmp_path / "unmounted").rename(disk)
    tiller("prune", "-y")
    assert cached() == needed
