import resource
from contextlib import contextmanager

import mlx.core as mx
import pytest

from engine.core.errors import explain
from engine.host.partials import reclaim
from sessions.store.atomic import new_file, new_folder, write_file


def test_what_a_killed_writer_left_is_reclaimed_and_nothing_else(tmp_path):
    (left := tmp_path / ".model.0123abcd.partial").mkdir()
    (left / "weights").touch()
    for name in (".rows.jsonl.89abcdef.partial", "mine.partial", ".mine.partial"):
        (tmp_path / name).touch()
    with new_folder(tmp_path / "model") as partial:
        (partial / "weights").touch()
        reclaim(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".mine.partial", "mine.partial", "model", "weights"]


@contextmanager
def room_for(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def write_text(path):
    with new_file(path) as file:
        file.write("x" * 8000)


def write_weights(path):
    with new_folder(path) as folder:
        mx.save_safetensors(str(folder / "model.safetensors"), {"weight": mx.zeros(80_000)})


@pytest.mark.parametrize("write", [lambda path: write_file(path, bytes(8000)), write_text, write_weights])
def test_a_full_disk_names_the_path_and_leaves_nothing(tmp_path, write):
    with pytest.raises(OSError, match="too large") as caught, room_for(1000):
        write(tmp_path / "result")
    assert f"{tmp_path / 'result'} could not be written" in explain(caught.value)
    assert list(tmp_path.iterdir()) == []
