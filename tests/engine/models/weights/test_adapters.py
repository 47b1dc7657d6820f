import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from tests.builders.marks import slow_after
from tests.builders.responses import write_method_project
from tests.builders.text import trained_logits, write_project

TOKENS = [[1, 9, 4, 17, 30, 8]]


def test_only_the_chosen_layers_are_adapted_and_mlx_lm_loads_them(tiller, tmp_path, chat_model):
    changes = {"lora.target_modules": ["q_proj", "mlp.up_proj"], "lora.layers": 1, "train.steps": 2}
    tiller("run", write_project(tmp_path, chat_model, changes), "--dir", run := tmp_path / "run")
    tiller("export", run, "--to", out := tmp_path / "out")
    layers = {name.rpartition(".")[0] for name in mx.load(str(out / "adapters.safetensors"))}
    assert layers == {"model.layers.1.self_attn.q_proj", "model.layers.1.mlp.up_proj"}
    network, _ = mlx_lm.load(str(chat_model), adapter_path=str(out))
    np.testing.assert_allclose(network(mx.array(TOKENS)), trained_logits(run, TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    ("setting", "said"), [('lora.target_modules=["qproj"]', "nearest: q_proj"), ("lora.layers=3", "only 2 blocks")]
)
def test_layers_that_the_model_lacks_are_refused(tiller, tmp_path, chat_model, setting, said):
    assert said in tiller("run", write_project(tmp_path, chat_model), set=[setting], status=2).output


@pytest.mark.parametrize("method", slow_after(1, ["sft", "grpo"]))
def test_dropout_changes_training_and_resumes_exactly(tiller, tmp_path, chat_model, method):
    changes = {"lora.dropout": 0.5, "train.learning_rate": 1e-2}
    write = write_project if method == "grpo" else lambda *given: write_method_project(*given[:2], method, given[2])
    tiller("run", toml := write(tmp_path, chat_model, changes), "--name", "whole")
    tiller("run", toml, "--name", "parts", set=["train.steps=2"])
    tiller("resume", "parts", set=["train.steps=4"])
    assert tiller.history("parts") == tiller.history("whole")
    norms = {}
    for setting in ("lora.dropout=0", "train.gradient_checkpointing=true", "train.gradient_checkpointing=false"):
        tiller("run", toml, "--dir", run := tmp_path / setting, set=[setting])
        norms[setting] = [row["grad_norm"] for row in tiller.json("metrics", run)]
    plain, checkpointed, dropped = norms.values()
    assert checkpointed == pytest.approx(dropped, rel=1e-3)
    assert plain != pytest.approx(dropped, rel=1e-2)


def test_a_model_quantised_as_it_loads_trains_as_its_converted_copy(tiller, tmp_path, chat_model):
    mlx_lm.convert(str(chat_model), str(tmp_path / "packed"), quantize=True, q_bits=4)
    toml = write_method_project(tmp_path, chat_model, "sft", {"train.steps": 2})
    tiller("run", toml, "--name", "loading", set=["model.quantize=4"])
    tiller("run", toml, "--name", "converted", set=[f"model.name={tmp_path / 'packed'}"])
    tiller("run", toml, "--name", "plain")
    assert tiller.history("loading") == tiller.history("converted") != tiller.history("plain")
    assert tiller.json("export", "loading", "--as", "fused", "--to", tmp_path / "out")[0]["whole_model"]
    again = [f"model.name={tmp_path / 'packed'}", "model.quantize=8"]
    assert "already 4-bit" in tiller("run", toml, set=again, status=2).output
