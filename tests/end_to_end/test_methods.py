"""Whole runs of each method, through the command line."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from sessions.store.session import Session
from tests.builders.responses import NAMES, PAIRS, write_method_project
from tests.builders.text import trained_logits, write_rows
from tests.builders.vision import write_vision_project

OWN_FIELDS = {
    "sft": ["nll"],
    "kto": ["label", "logprob", "z"],
    "gkd": ["source", "divergence", "differences"],
    "ppo": ["kl", "value"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_method_resumes_exactly_evaluates_and_exports(tiller, tmp_path, chat_model, name):
    toml, whole, split = write_method_project(tmp_path, chat_model, name), tmp_path / "whole", tmp_path / "split"
    assert tiller("run", toml, "--dir", whole).stdout.count("held-out") == 3
    tiller("run", toml, "--dir", split, set=["train.steps=1"])
    tiller("resume", split, set=["train.steps=4"])
    metrics, rollouts = tiller.history(whole)
    assert tiller.history(split) == (metrics, rollouts)
    assert all(field in row for row in rollouts for field in OWN_FIELDS.get(name, ["role", "margin"]))
    assert tiller.json("eval", split)[0]["rows"] == 4
    assert len(tiller("rollouts", split).stdout.splitlines()) == len(rollouts) + 4 * 2

    [report], tokens = tiller.json("export", split, "--to", tmp_path / "adapter"), [[1, 5, 6, 7]]
    network = mlx_lm.load(str(chat_model), adapter_path=str(tmp_path / "adapter"))[0]
    np.testing.assert_allclose(network(mx.array(tokens)), trained_logits(whole, tokens), atol=1e-4)
    assert report["change_from_start"] > 1e-3
    heads = {"ppo": ["value_head.safetensors"], "reward": ["score_head.safetensors"]}
    assert [path.name for path in (tmp_path / "adapter").glob("*_head.*")] == heads.get(name, [])


def test_a_fork_may_change_the_method_and_a_resume_its_live_settings(tiller, tmp_path, chat_model):
    run, fork = tmp_path / "run", tmp_path / "fork"
    tiller("run", write_method_project(tmp_path, chat_model, "sft"), "--dir", run)
    assert "fork" in tiller("resume", run, set=["method.name=dpo"], status=2).output
    tiller("fork", run, "--step", 2, "--dir", fork, set=["method.name=simpo"])
    assert Session(fork).settings.method.beta == 2
    tiller("resume", fork, set=["method.simpo_gamma=0.5"])
    assert ["margin" in row for row in tiller.json("metrics", fork)] == [False, False, True, True]
    critic = ["method.name=ppo", "method.max_completion_length=4", "rewards.length.function=length", "train.steps=5"]
    tiller("fork", fork, "--dir", tmp_path / "critic", set=critic)
    assert "value loss" in tiller("resume", tmp_path / "critic").stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo", "orpo", "kto"])
def test_the_response_methods_train_on_images(tiller, tmp_path, vision_model, name):
    """CPO and SimPO differ from ORPO only in their loss, which sees no image."""
    changes = {"method.name": name, "lora.vision": name in ("sft", "dpo", "kto"), "data.source": "images/pairs.jsonl"}
    toml, run = write_vision_project(tmp_path, vision_model, changes), tmp_path / "run"
    write_rows(tmp_path / "images/pairs.jsonl", [row | {"image": f"{n}.png"} for n, row in enumerate(PAIRS[:8])])
    tiller("run", toml, "--dir", run)
    before, after = (row["loss"] for row in Session(run).evaluations.rows())
    assert after < before
    weights = Session(run).checkpoints.load(2).arrays
    seeing = [each for key, each in weights.items() if key.startswith("weights/vision") and key.endswith("lora_b")]
    assert any(each.any() for each in seeing) == changes["lora.vision"]
    tiller("fork", run, "--step", 1, "--dir", tmp_path / "fork")
    tiller("resume", tmp_path / "fork")
    assert tiller.history(tmp_path / "fork")[0] == tiller.history(run)[0]
    assert all(row["images"] for row in tiller.json("rollouts", run))


@pytest.mark.parametrize("base", ["default", "last_round", "all"])
def test_sft_on_an_image_and_several_turns_trains_what_its_base_says(tiller, tmp_path, vision_model, base):
    changes = {"method.name": "sft", "method.loss_scale": base, "data.source": "images/chats.jsonl", "data.holdout": 0}
    toml = write_vision_project(tmp_path, vision_model, changes | {"train.steps": 1, "data.image_splitting": False})
    texts = {"user": ["<image>read.", "again."], "assistant": ["one", "three"]}
    messages = [{"role": role, "content": texts[role][turn]} for turn in (0, 1) for role in texts]
    (tmp_path / "images/chats.jsonl").write_text(json.dumps({"messages": messages, "images": ["0.png"]}))
    tiller("run", toml)
    trained = tiller.json("rollouts", "run-1")[0]["trained_tokens"]
    spelled = {"default": " one$ three$", "last_round": " three$", "all": "u: read.$a: one$u: again.$a: three$"}
    assert trained == len(spelled[base])  # A token a character, with $ for the end of a turn, and none for the image.
    assert tiller.json("metrics", "run-1")[0]["loss"] < 6


@pytest.mark.parametrize("name", ["gkd", "reward"])
def test_the_others_refuse_images_and_say_what_to_do(tiller, tmp_path, chat_model, vision_model, name):
    write_vision_project(tmp_path, vision_model)
    rows = [row | {"image": "images/0.png"} for row in PAIRS]
    toml = write_method_project(tmp_path, chat_model, name, rows=rows)
    assert f"which {name} does not take" in tiller("run", toml, status=2).output
    tiller("run", toml, set=["data.images=false", "train.steps=1"])
