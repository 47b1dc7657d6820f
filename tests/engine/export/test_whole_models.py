"""Whole models keep their training in every precision, and each check of an export catches a planted fault."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner.lora import LoRALinear

from engine.export import whole_models
from engine.export import writing as export
from engine.models.text import backend as text_backend
from engine.models.weights.precision import in_float32
from sessions.store.session import Session
from tests.builders.responses import write_method_project
from tests.builders.text import PRECISIONS, write_model_in
from tests.builders.vision import write_vision_model, write_vision_project

# A few steps at this rate move a weight by far less than half precision's spacing.
FAINT = {"train.learning_rate": 1e-6, "train.steps": 2, "train.eval_every": 0}


@pytest.fixture
def trained(tiller, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def training(precision, changes=None, method="sft"):
        changes = write_model_in(precision, tmp_path / "model") | FAINT | (changes or {})
        tiller("run", write_method_project(tmp_path, "", method, changes), "--dir", "run")

    return training


def weights_of(folder):
    return mx.load(str(folder / "model.safetensors"))


def share_on_disk(tmp_path, folder):
    """Worked out from the files alone."""
    arrays, base, written = (
        Session(tmp_path / "run").checkpoints.load(2).arrays,
        weights_of(tmp_path / "model"),
        weights_of(folder),
    )
    along = whole = 0.0
    for layer in (
        name.removeprefix("weights/").removesuffix(".lora_a")
        for name in arrays
        if name.startswith("weights/") and name.endswith("_a")
    ):
        update = 4 * (arrays[f"weights/{layer}.lora_a"] @ arrays[f"weights/{layer}.lora_b"]).T
        held = written[f"{layer}.weight"].astype(mx.float32) - base[f"{layer}.weight"].astype(mx.float32)
        along, whole = along + float((update * held).sum()), whole + float(update.square().sum())
    return along / whole


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_by_default_the_update_is_kept_and_dtype_warns_when_it_is_lost(tiller, trained, tmp_path, precision):
    trained(precision)
    [kept] = tiller.json("export", "run", "--as", "fused", "--to", "kept")
    assert (kept["dtype"], kept["update_kept"]) == ("float32", pytest.approx(1, abs=0.01))
    assert share_on_disk(tmp_path, tmp_path / "kept") == pytest.approx(1, abs=0.01)
    lost = tiller("export", "run", "--as", "fused", "--dtype", precision, "--to", "lost")
    share = share_on_disk(tmp_path, tmp_path / "lost")
    assert share < 0.5
    assert f"hold {share:.1%} of the update" in lost.stdout
    assert f"warning: rounding to {precision} lost" in lost.stderr
    for folder, dtype in {"kept": "float32", "lost": precision}.items():
        config = json.loads((tmp_path / folder / "config.json").read_text())
        assert (config["dtype"], config["torch_dtype"]) == (dtype, dtype)
        assert {str(each.dtype) for each in weights_of(tmp_path / folder).values()} == {f"mlx.core.{dtype}"}


def test_an_update_that_half_precision_can_hold_stays_in_half_precision(tiller, trained):
    trained("bfloat16", {"train.learning_rate": 1e-2})
    result = tiller("export", "run", "--as", "fused", "--to", "out")
    assert "Its weights are bfloat16" in result.stdout
    assert "warning" not in result.stderr


@pytest.mark.slow
def test_requantising_is_measured_too_and_loads_in_mlx_lm(tiller, trained, tmp_path):
    trained("4-bit", {"train.learning_rate": 1e-4})
    [default] = tiller.json("export", "run", "--as", "fused", "--to", "default")
    assert default["update_kept"] >= 0.9
    assert "quantization" not in json.loads((tmp_path / "default" / "config.json").read_text())
    assert (
        "rounding to 4-bit lost" in tiller("export", "run", "--as", "fused", "--dtype", "4bit", "--to", "packed").stderr
    )
    assert mlx_lm.load("packed")[0].layers[0].mlp.up_proj.bits == 4


def test_rounding_that_outweighs_the_training_is_said(tiller, trained):
    trained("float32", {"train.learning_rate": 1e-3})
    assert "moved the logits" in tiller("export", "run", "--as", "fused", "--dtype", "4-bit", "--to", "out").stderr
    assert (
        "--as fused and --as ollama only"
        in tiller("export", "run", "--dtype", "float16", "--to", "other", status=2).stderr
    )


def test_full_weights_are_written_from_their_float32_master(tiller, trained, tmp_path):
    trained("bfloat16", {"lora.rank": 0})
    assert tiller.json("export", "run", "--to", "out")[0]["dtype"] == "float32"
    master = Session(tmp_path / "run").checkpoints.load(2).arrays
    for name, weight in weights_of(tmp_path / "out").items():
        np.testing.assert_array_equal(weight, master[f"weights/{name}"])


def test_a_large_model_is_written_in_shards(tiller, trained, tmp_path, monkeypatch):
    trained("float32")
    monkeypatch.setattr(whole_models, "make_shards", lambda weights: [{name: each} for name, each in weights.items()])
    assert tiller.json("export", "run", "--as", "fused", "--to", "out")[0]["reload_difference"] < 1e-5
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) == len(weights_of(tmp_path / "model"))


@pytest.mark.slow
def test_a_vision_models_parts_all_name_the_written_precision(tiller, tmp_path):
    changes = (
        write_model_in("bfloat16", tmp_path / "model", "idefics3", write_vision_model) | FAINT | {"lora.vision": True}
    )
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    config["text_config"]["torch_dtype"] = config["vision_config"]["dtype"] = "bfloat16"
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    tiller("run", write_vision_project(tmp_path, "", changes))
    assert tiller.json("export", "run-1", "--as", "fused", "--to", tmp_path / "out")[0]["update_kept"] > 0.99
    assert "bfloat16" not in (tmp_path / "out" / "config.json").read_text()
    assert (
        tiller.json("export", "run-1", "--as", "fused", "--dtype", "8-bit", "--to", tmp_path / "packed")[0]["dtype"]
        == "8-bit"
    )


def unfused(layer, dequantize):
    return in_float32(layer.linear)


def writing_the_base(tmp_path):
    def write(weights, folder, in_one_file):
        base = whole_models.fused(mlx_lm.load(str(tmp_path / "model"))[0])
        whole_models.write_weights(whole_models.model_weights(base), folder, in_one_file)

    return write


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.slow
def test_an_export_that_has_lost_the_training_is_refused(tiller, trained, tmp_path, precision):
    trained(precision, {"train.learning_rate": 5e-5})
    faults = [
        ("adapter", text_backend, "load_adapters", lambda network, folder: network),
        ("fused", LoRALinear, "fuse", unfused),
        ("fused", export, "write_weights", writing_the_base(tmp_path)),
    ]
    for kind, *fault in faults:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*fault)
            assert "logits differ" in tiller("export", "run", "--as", kind, "--to", "out", status=1).stderr, fault
        assert not (tmp_path / "out").exists()
    assert 0 < tiller.json("export", "run", "--as", "fused", "--to", "out")[0]["change_from_start"] < 0.05


@pytest.mark.parametrize("precision", ["bfloat16", "4-bit"])
@pytest.mark.slow
def test_a_reward_model_that_scores_otherwise_is_refused(tiller, trained, monkeypatch, precision):
    trained(precision, {"train.learning_rate": 1e-3}, "reward")
    tiller("export", "run", "--to", "whole")
    monkeypatch.setattr("engine.models.reward_model._score_head", lambda *_: {"weight": mx.zeros((1, 64))})
    assert "score differs" in tiller("export", "run", "--to", "out", status=1).stderr
