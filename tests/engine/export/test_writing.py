import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from engine.models.text import backend as text_backend
from tests.builders.marks import slow_after
from tests.builders.text import trained_logits, write_model, write_project

TOKENS = [[1, 9, 4, 17, 30, 8]]


@pytest.mark.parametrize(
    ("architecture", "quantised", "rank"),
    slow_after(
        2, [("llama", False, 4), ("llama", True, 4), ("qwen3_5", False, 4), ("llama", False, 0), ("llama", True, 0)]
    ),
)
def test_plain_mlx_lm_loads_the_export_and_gives_the_policys_logits(tiller, tmp_path, architecture, quantised, rank):
    model, run, out = write_model(tmp_path / "model", architecture, quantised), tmp_path / "run", tmp_path / "out"
    toml = write_project(tmp_path / "project", model, {"lora.rank": rank, "train.steps": 2})
    tiller("run", toml, "--dir", run)
    expected = trained_logits(run, TOKENS)
    toml.with_name("rows.jsonl").unlink()
    [report] = tiller.json("export", run, "--to", out)
    assert (report["adapter"], report["whole_model"]) == (bool(rank) or not quantised, not rank)
    loaded = [mlx_lm.load(str(model), adapter_path=str(out))] if report["adapter"] else []
    loaded += [mlx_lm.load(str(out))] if report["whole_model"] else []
    for network, _ in loaded:
        np.testing.assert_allclose(network(mx.array(TOKENS)), expected, atol=1e-5)
    assert np.abs(mlx_lm.load(str(model))[0](mx.array(TOKENS)) - expected).max() > 0.01


@pytest.fixture
def run(tiller, tmp_path, chat_model):
    tiller("run", write_project(tmp_path / "project", chat_model), "--dir", tmp_path / "run")
    return tmp_path / "run"


def test_an_export_that_does_not_load_back_is_not_left_behind(tiller, run, tmp_path, monkeypatch):
    monkeypatch.setattr(text_backend, "load_adapters", lambda network, folder: network)
    assert "logits differ" in tiller("export", run, "--to", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_a_base_that_has_changed_is_refused(tiller, tmp_path):
    model = write_model(tmp_path / "model")
    tiller("run", write_project(tmp_path, model, {"train.steps": 1, "train.eval_every": 0}))
    write_model(model, dtype="float16")
    for kind in ("adapter", "peft", "fused"):
        assert "has changed" in tiller("export", "run-1", "--as", kind, "--to", tmp_path / "out", status=2).stderr


def test_an_untrained_export_says_so(tiller, run, tmp_path):
    assert "learned nothing" in tiller("export", run, "--step", 0, "--to", tmp_path / "out").stdout


def test_a_run_from_an_adapter_takes_its_shape_and_has_it_as_reference(tiller, run, tmp_path, chat_model):
    tiller("export", run, "--to", tmp_path / "adapter")
    changes = {"model.adapter": "../adapter", "lora": None, "method.track_kl": True, "train.learning_rate": 1e-12}
    toml = write_project(tmp_path / "second", chat_model, changes)
    tiller("run", toml, "--dir", tmp_path / "next")
    assert tiller.json("eval", tmp_path / "next", "--step", 0)[0] == tiller.json("eval", run)[0] | {"step": 0}
    first, second, *_ = tiller.json("metrics", tmp_path / "next")
    assert first["updates"]
    assert second["kl"] == pytest.approx(0, abs=1e-9)
    assert "has 4" in tiller("run", toml, set=["lora.rank=8"], status=2).stderr
