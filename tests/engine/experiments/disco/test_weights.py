"""Where the rule's weights come from. The published file is stood in for by a small one, on a server set up here."""

import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.experiments.disco import weights


@pytest.fixture
def published(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    file = tmp_path / "site/disco_103.npz"
    np.savez(file, w=np.arange(3, dtype=np.float32))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=file.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(weights, "URL", f"http://127.0.0.1:{server.server_port}/disco_103.npz")
        monkeypatch.setattr(weights, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
        yield file
        server.shutdown()


def load(setting=None):
    return weights.load_rule_weights(setting and str(setting), 0, Control())["w"].tolist()


def test_the_download_is_made_once_and_again_if_its_copy_is_damaged(published, tmp_path):
    assert load() == [0, 1, 2]
    (tmp_path / "home/downloads/disco_103.npz").write_bytes(b"torn")
    assert load() == [0, 1, 2]
    published.unlink()
    assert load() == [0, 1, 2]


def test_the_setting_comes_before_the_variable_and_that_before_the_download(published, tmp_path, monkeypatch):
    monkeypatch.setenv("TILLER_DISCO_WEIGHTS", str(tmp_path / "absent.npz"))
    assert load(published) == [0, 1, 2]
    with pytest.raises(InputError, match=r"TILLER_DISCO_WEIGHTS: .*absent\.npz cannot be read"):
        load()
    monkeypatch.setenv("TILLER_DISCO_WEIGHTS", str(published))
    assert load() == [0, 1, 2]
    assert not (tmp_path / "home/downloads").exists()


def test_another_file_is_refused_wherever_it_comes_from(published, tmp_path):
    published.write_bytes(published.read_bytes() + b" ")
    for setting in (None, published):
        with pytest.raises(InputError, match=r"is not the published disco_103\.npz"):
            load(setting)
    assert not (tmp_path / "home/downloads").exists()


def test_without_them_nothing_trains_and_the_error_says_where_to_get_them(published, tiller):
    published.unlink()
    output = tiller("run", "disco-cartpole", status=2).output
    assert all(part in output for part in ("could not be downloaded", weights.URL, "TILLER_DISCO_WEIGHTS"))
    assert tiller.json("list") == []
