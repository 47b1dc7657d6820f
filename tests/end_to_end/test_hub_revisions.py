"""A run goes on from the commits that it began with, after the hub has moved on, and with no network."""

import json

import pytest

from sessions.store.session import Session
from tests.builders.hub import Hub
from tests.builders.responses import PAIRS, rewritten, write_method_project
from tests.builders.text import write_model, write_rows
from tests.builders.vision import write_vision_model, write_vision_project

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "cache") as server:
        yield server
        server.shutdown()


def push_rows(hub, folder, rows, suffix):
    import pyarrow
    import pyarrow.parquet

    folder.mkdir(exist_ok=True)
    if suffix == "jsonl":
        write_rows(folder / "train.jsonl", rows)
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    return hub.push("datasets/someone/pairs", folder)


def move_model_on(hub, folder):
    return hub.push("someone/model", rewritten(folder, lambda weights: {name: 2 * w for name, w in weights.items()}))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_resume_and_a_fork_keep_the_commits_of_the_start(hub, tiller, tmp_path, suffix):
    model, first, second = write_model(tmp_path / "model"), tmp_path / "first", tmp_path / "second"
    commits = [
        hub.push("someone/model", model),
        hub.push("someone/reference", model),
        push_rows(hub, tmp_path / "data", PAIRS, suffix),
    ]
    changes = {"model.name": "someone/model", "method.ref_model": "someone/reference", "data.source": "someone/pairs"}
    toml = write_method_project(tmp_path, "", "dpo", changes)
    hub.tiller("run", toml, "--dir", first)
    assert list(Session(first).commits.values()) == commits

    move_model_on(hub, model)
    hub.push("someone/reference", model)
    push_rows(hub, tmp_path / "data", PAIRS[::-1], suffix)
    hub.tiller("run", toml, "--dir", second)  # It takes the new ones, and leaves them in the cache as `main`.
    assert tiller.history(second) != tiller.history(first)
    hub.tiller("fork", first, "--step", 2, "--dir", fork := tmp_path / "fork")
    hub.tiller("resume", fork, "--set", "train.steps=3")
    hub.tiller("resume", fork, "--set", "train.steps=4", offline=True)
    assert tiller.history(fork) == tiller.history(first)

    pinned = [f"model.revision={commits[0]}", f"data.revision={commits[2]}", "method.ref_model="]
    hub.tiller("run", toml, "--dir", tmp_path / "pinned", *(part for each in pinned for part in ("--set", each)))
    assert tiller.history(tmp_path / "pinned") == tiller.history(first)
    hub.tiller("export", first, "--to", tmp_path / "adapter", offline=True)
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["revision"] == commits[0]


def test_a_session_stored_without_commits_finds_its_model_by_its_digests(hub, tmp_path):
    commit, run = hub.push("someone/model", write_model(tmp_path / "model")), tmp_path / "run"
    toml = write_method_project(tmp_path, "", "sft", {"model.name": "someone/model"})
    hub.tiller("run", toml, "--dir", run)
    write_rows(
        run / "journal.jsonl", [{k: v for k, v in entry.items() if k != "commits"} for entry in Session(run).entries]
    )
    move_model_on(hub, tmp_path / "model")
    assert "Finished at step 5" in hub.tiller("resume", run, "--set", "train.steps=5")
    assert list(Session(run).commits.values()) == [commit]
    assert "no revision 'v9'" in hub.tiller("run", toml, "--set", "model.revision=v9", status=2)


def test_a_vision_model_is_fetched_with_the_files_that_mlx_vlm_reads(hub, tmp_path):
    model = write_vision_model(tmp_path / "model")
    (model / "model.safetensors").rename(model / "weights.safetensors")
    (model / "pieces.model").write_text("a sentencepiece model")
    hub.push("someone/seer", model)
    hub.tiller("run", write_vision_project(tmp_path, "someone/seer"))
    assert {"weights.safetensors", "pieces.model"} <= set(hub.fetched)
