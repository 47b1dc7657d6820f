import json
import os
import subprocess
from contextlib import closing

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from engine.core.control import Control
from engine.models.weights.peft import WEIGHTS_FILE, write_peft
from engine.settings import LoraSettings
from engine.trainer import build_trainer
from sessions.store.session import Session
from tests.builders.real_models import shallow_copy
from tests.builders.responses import write_method_project
from tests.builders.text import CHECKOUT, trained_logits, write_model, write_project
from tests.builders.vision import write_vision_project, writing

TOKENS = [[1, 9, 4, 17, 30, 8]]


@pytest.fixture
def in_transformers(tmp_path):
    if not (python := os.environ.get("TILLER_TORCH_PYTHON")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "TILLER_TORCH_PYTHON names no Python with torch and PEFT"
        )

    def logits(base, inputs, *exports):
        np.savez(tmp_path / "inputs.npz", **inputs)
        program, files = CHECKOUT / "tests/builders/in_transformers.py", [tmp_path / "inputs.npz", tmp_path / "out.npz"]
        cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Or every call compiles torch again.
        subprocess.run([python, "-P", program, base, *files, *exports], check=True, env=cached)
        return dict(np.load(files[1]))

    return logits


def exported(tiller, run, tmp_path):
    tiller("export", run, "--as", "peft", "--to", tmp_path / "peft")
    tiller("export", run, "--as", "fused", "--dtype", "float32", "--to", tmp_path / "fused")
    return tmp_path / "peft", tmp_path / "fused"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3", "real"])
def test_a_text_model_gives_the_same_logits_there_and_back(tiller, tmp_path, in_transformers, architecture):
    if architecture == "real":
        base = shallow_copy("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "m", blocks=4)
    else:
        base = write_model(tmp_path / "m", architecture)
    changes = {"train.steps": 2, "train.learning_rate": 3e-3, "data.holdout": 0, "model.dtype": "float32"}
    tiller("run", toml := write_method_project(tmp_path, base, "sft", changes), "--dir", run := tmp_path / "run")
    theirs = in_transformers(base, {"input_ids": TOKENS}, *exported(tiller, run, tmp_path), tmp_path / "made")
    ours = trained_logits(run, TOKENS)
    for kind in ("peft", "fused"):
        np.testing.assert_allclose(theirs[kind], ours, atol=1e-3)
    assert np.abs(theirs["made"] - ours).max() > 0.1

    toml = write_method_project(tmp_path, base, "sft", changes | {"lora.rank": None, "model.adapter": "./made"})
    tiller("run", toml, "--dir", tmp_path / "from-peft", set=["train.learning_rate=1e-12", "train.steps=1"])
    np.testing.assert_allclose(trained_logits(tmp_path / "from-peft", TOKENS), theirs["made"], atol=1e-3)


@pytest.mark.slow
def test_smolvlm_gives_the_same_logits_there(tiller, tmp_path, in_transformers):
    base = shallow_copy("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "base", blocks=1)
    changes = {"method": {"name": "sft"}, "rewards": None, "train.steps": 1, "train.batch_size": 1, "data.holdout": 0}
    changes |= {
        "data.image_splitting": False,
        "lora.vision": True,
        "train.learning_rate": 1e-3,
        "model.dtype": "float32",
    }
    tiller("run", write_vision_project(tmp_path, base, changes), "--dir", run := tmp_path / "run")
    session = Session(run)
    with closing(build_trainer(session.engine_settings(session.revision), Control())) as trainer:
        network = trainer.policy.network
        tokens = np.array([[1, 9, *[network.config.image_token_index] * 64, 17, 30]])
        pixels = np.array(writing("42", (512, 512)), np.float32).transpose(2, 0, 1)[None, None] / 127.5 - 1
        start = np.array(network(mx.array(tokens), mx.array(pixels)).logits)
        trainer.restore(session.checkpoints.load(1))
        ours = np.array(network(mx.array(tokens), mx.array(pixels)).logits)
    assert np.abs(ours - start).max() > 0.1
    for logits in in_transformers(
        base, {"input_ids": tokens, "pixel_values": pixels}, *exported(tiller, run, tmp_path)
    ).values():
        np.testing.assert_allclose(logits, ours, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({}, "PEFT adapter with no adapter_model"),
        ({"use_dora": True}, "use_dora"),
        *(
            ({"init_lora_weights": start}, f"not a plain LoRA (init_lora_weights = {start})")
            for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")
        ),
    ],
)
def test_a_peft_adapter_that_cannot_be_used_is_refused_with_the_cause(tiller, tmp_path, chat_model, config, said):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config))
    if config:
        mx.save_safetensors(str(adapter / "adapter_model.safetensors"), {"a": mx.zeros(1)})
    toml = write_project(tmp_path, chat_model, {"model.adapter": "./adapter"})
    assert said in tiller("run", toml, status=2).output


def test_qwen3_5_trained_on_text_has_the_layer_names_of_its_causal_model(tmp_path):
    network = mlx_lm.load(str(write_model(tmp_path / "model", "qwen3_5")))[0]
    linear_to_lora_layers(network, 1, {"rank": 2, "scale": 1, "dropout": 0, "keys": ["mlp.up_proj"]})
    write_peft(network, "qwen3_5", LoraSettings(), {"model": "Qwen/Qwen3.5-0.8B"}, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == [
        "model.layers.1.mlp.up_proj"
    ]
    assert "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight" in mx.load(str(tmp_path / WEIGHTS_FILE))
