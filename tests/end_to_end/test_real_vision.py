"""SmolVLM-256M-Instruct, from the hub."""

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from mlx import nn
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs
from PIL import Image

from engine.core.control import Control
from engine.host.device import compute_dtype
from engine.host.hub import download_model
from sessions.store.session import Session

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_it_trains_its_tower_on_real_formulas_and_plain_mlx_vlm_agrees_with_its_adapter(
    tiller, tmp_path, shared_inputs
):
    (tmp_path / "run.toml").write_text(f"""
        model.name = "{MODEL}"
        lora.vision = true
        data = {{ source = "{shared_inputs / "latex_ocr"}", split = "train[3:4]", image_splitting = false }}
        method = {{ name = "grpo", num_generations = 4, max_completion_length = 24, beta = 0.0 }}
        train = {{ steps = 1, batch_size = 1, eval_every = 0, learning_rate = 1e-4, save_adapter = true }}
        rewards = [{{ name = "latex" }}]
    """)
    session = Session(tmp_path / "run")
    assert "plain path" not in tiller("run", tmp_path / "run.toml", "--dir", session.folder).stdout
    adapter = mx.load(str(session.adapter_folder / "adapters.safetensors"))
    moved = {name.partition(".")[0] for name, weight in adapter.items() if name.endswith("lora_b") and weight.any()}
    assert moved == {"language_model", "vision_model", "connector"}

    # The next step samples from the policy that was exported.
    tiller("resume", session.folder, set=["train.steps=2", "train.save_adapter=false", "rewards.latex.weight=0"])
    sampled = tiller.json("rollouts", session.folder, "--step", 2)[0]
    assert sampled["answer"] == r"\partial_{\mu} (F^{\mu\nu}-ej^{\mu}x^{\nu})=0 ."
    folder = download_model(MODEL, ["*.json"], Control())
    network, processor = mlx_vlm.load(str(folder), adapter_path=str(session.adapter_folder))
    if dtype := compute_dtype("auto"):
        network.set_dtype(dtype)
    processor.image_processor.do_image_splitting = False
    text = apply_chat_template(processor, network.config, sampled["prompt"], num_images=1)
    inputs = prepare_inputs(processor, images=[Image.open(sampled["images"][0])], prompts=text)
    written = mx.array([sampled["token_ids"]])
    logits = network(mx.concatenate([inputs["input_ids"], written], axis=1)[:, :-1], inputs["pixel_values"]).logits
    logprobs = -nn.losses.cross_entropy(logits[:, -written.size :].astype(mx.float32), written)
    np.testing.assert_allclose(logprobs[0], sampled["logprobs"], atol=2e-3 if dtype == mx.float32 else 0.25)
