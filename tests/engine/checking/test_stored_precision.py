import shutil

import mlx.core as mx
import pytest

from engine.checking import stored_precision
from engine.settings import ModelSettings
from tests.builders.hub import Hub
from tests.builders.text import write_model


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    monkeypatch.setattr("engine.host.device.on_cpu", lambda: False)


def expected(folder, config, **model):
    return stored_precision.expected_float_type(folder, config, ModelSettings(**{"name": str(folder)} | model))


@pytest.mark.parametrize(("dtype", "is_packed"), [("float32", False), ("bfloat16", False), ("float16", True)])
def test_the_weights_say_what_the_config_does_not(tmp_path, dtype, is_packed):
    write_model(tmp_path, quantised=is_packed, dtype=dtype)
    assert expected(tmp_path, {}) == expected(tmp_path, {"torch_dtype": "float32"}) == getattr(mx, dtype)
    assert expected(tmp_path, {}, dtype="float16") == mx.float16
    (tmp_path / "model.safetensors").write_text("damaged")
    assert expected(tmp_path, {"dtype": None, "text_config": {"torch_dtype": "float16"}}) == mx.float16


@pytest.mark.slow
def test_a_model_on_the_hub_is_asked_for_its_header(tmp_path, chat_model, monkeypatch):
    with Hub(tmp_path) as hub:
        (folder := tmp_path / hub.push("some/model", chat_model)).mkdir()
        shutil.copy(chat_model / "config.json", folder)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert expected(folder, {}, name="some/model") == mx.float32
        assert expected(folder, {}, name="some/other") == mx.bfloat16
        hub.shutdown()
