"""Whole runs on images, through the command line."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs
from PIL import Image

from engine.core.control import Control
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from sessions.store.session import Session
from tests.builders.text import write_project
from tests.builders.vision import write_vision_model, write_vision_project, writing


def checkpoint(run, step):
    arrays = Session(run).checkpoints.load(step).arrays
    return {name.removeprefix("weights/"): np.array(each) for name, each in arrays.items() if "weights/" in name}


def changed_sides(run, step=2):
    before, after = checkpoint(run, 0), checkpoint(run, step)
    moved = [name for name in after if not np.array_equal(before[name], after[name])]
    return {"language" if name.startswith("language_model") else "vision" for name in moved}


def history(tiller, run):
    metrics, rollouts = tiller.history(run)
    return metrics, [row | {"images": [Path(path).name for path in row["images"]]} for row in rollouts]


def logits_in_plain_mlx_vlm(model, adapter=None):
    network, processor = mlx_vlm.load(str(model), adapter_path=adapter and str(adapter), trust_remote_code=False)
    text = apply_chat_template(processor, network.config, "read.", num_images=1)
    inputs = prepare_inputs(processor, images=[writing("42")], prompts=text)
    inputs.pop("attention_mask")
    return np.array(network(inputs.pop("input_ids"), inputs.pop("pixel_values"), **inputs).logits[0, -1])


def logits_of_the_policy(run):
    session = Session(run)
    with closing(build_trainer(session.engine_settings(session.revision), Control())) as trainer:
        trainer.restore(session.checkpoints.load(session.steps_done))
        policy = trainer.policy
        prompt = policy.chat.encode("read.", [writing("42")])
        return np.array(next(policy.backend.decoders([prompt], 1, lambda: None, 1, policy.fast_paths)).logits_BV[0])


@pytest.mark.slow
def test_each_architecture_trains_its_tower_resumes_exactly_and_exports(tiller, tmp_path, each_vision_model):
    toml, whole, split = (
        write_vision_project(tmp_path, each_vision_model, {"lora.vision": True}),
        tmp_path / "a",
        tmp_path / "b",
    )
    tiller("run", toml, "--dir", whole)
    assert changed_sides(whole) == {"language", "vision"}

    tiller("fork", whole, "--step", 1, "--dir", split)
    tiller("resume", split)
    assert history(tiller, split) == history(tiller, whole)
    np.testing.assert_equal(checkpoint(split, 2), checkpoint(whole, 2))

    shutil.move(tmp_path / "images", tmp_path / "elsewhere")
    [report] = tiller.json("export", split, "--to", tmp_path / "adapter")
    shutil.move(tmp_path / "elsewhere", tmp_path / "images")
    assert report["library"] == "mlx-vlm"
    exported = logits_in_plain_mlx_vlm(each_vision_model, tmp_path / "adapter")
    np.testing.assert_allclose(exported, logits_of_the_policy(whole), atol=1e-4)
    assert np.abs(exported - logits_in_plain_mlx_vlm(each_vision_model)).max() > 1e-2


@pytest.mark.slow
def test_another_group_method_trains_on_images_for_several_iterations(tiller, tmp_path, vision_model):
    changes = {"method.name": "dapo", "method.num_iterations": 2, "train.eval_every": 0}
    tiller("run", write_vision_project(tmp_path, vision_model, changes), "--dir", tmp_path / "run")
    assert changed_sides(tmp_path / "run") == {"language"}


@pytest.mark.slow
def test_a_resumed_run_with_an_empty_cache_equals_one_that_never_stopped(tiller, tmp_path, vision_model):
    toml = write_vision_project(tmp_path, vision_model, {"train.steps": 6, "curriculum.mode": "learnability"})
    tiller("run", toml, "--dir", tmp_path / "a")
    tiller("run", toml, "--dir", tmp_path / "b", set=["train.steps=4"])
    tiller("resume", tmp_path / "b", set=["train.steps=6", "train.image_cache_mb=0"])
    assert history(tiller, tmp_path / "b") == history(tiller, tmp_path / "a")
    assert tiller.json("eval", tmp_path / "b") == tiller.json("eval", tmp_path / "a")


@pytest.mark.slow
def test_error_rates_are_reported_before_during_and_after(tiller, tmp_path, vision_model):
    toml = write_vision_project(tmp_path, vision_model, {"train.eval_every": 1})
    output = tiller("run", toml, "--dir", tmp_path / "run").stdout
    assert [line.split()[1] for line in output.splitlines() if "CER" in line and "WER" in line] == ["0", "1", "2"]
    [figures] = tiller.json("eval", tmp_path / "run", "--step", 0)
    assert figures["cer"] >= 1 - figures["rewards"]["cer"] > 0
    assert (figures["wer"] >= 1, figures["exact_match"], figures["rows"]) == (True, 0, 2)


def test_a_session_and_its_fork_keep_their_own_copies_of_the_images(tiller, tmp_path, vision_model):
    tiller("run", write_vision_project(tmp_path, vision_model), "--dir", tmp_path / "run")
    tiller("fork", tmp_path / "run", "--step", 1, "--dir", tmp_path / "fork")
    shutil.rmtree(tmp_path / "run")
    rows = tiller.json("rollouts", tmp_path / "fork") + tiller.json("rollouts", tmp_path / "fork", "--held-out")
    for row in rows:
        with Image.open(row["images"][0]) as kept, Image.open(tmp_path / f"images/{int(row['answer'])}.png") as shown:
            assert kept.tobytes() == shown.tobytes()
    assert len(list((tmp_path / "fork/images").iterdir())) == len({row["answer"] for row in rows}) == 4


@pytest.mark.slow
def test_a_finished_run_saves_its_adapter_and_a_longer_one_replaces_it(tiller, tmp_path, vision_model):
    run, toml = tmp_path / "run", write_vision_project(tmp_path, vision_model, {"train.save_adapter": True})
    assert f"Saved the adapter in {run / 'adapter'}" in tiller("run", toml, "--dir", run).stdout
    first = logits_in_plain_mlx_vlm(vision_model, run / "adapter")
    assert "Saved the adapter" not in tiller("resume", run).stdout
    tiller("resume", run, set=["train.steps=3"])
    second = logits_in_plain_mlx_vlm(vision_model, run / "adapter")
    np.testing.assert_allclose(second, logits_of_the_policy(run), atol=1e-4)
    assert np.abs(second - first).max() > 1e-3


@pytest.mark.slow
def test_a_run_from_an_adapter_trains_the_side_it_is_told_to_and_exports_both(tiller, tmp_path, vision_model):
    toml = write_vision_project(tmp_path, vision_model, {"train.save_adapter": True})
    tiller("run", toml, "--dir", tmp_path / "a")
    start = [f"model.adapter={tmp_path / 'a/adapter'}", "lora.vision=true", "lora.language=false"]
    tiller("run", toml, "--dir", tmp_path / "b", set=[*start, "method.track_kl=true", "train.learning_rate=1e-7"])
    assert changed_sides(tmp_path / "b") == {"vision"}
    assert tiller.json("metrics", tmp_path / "b")[1]["kl"] == pytest.approx(0, abs=1e-6)
    first, second = (mx.load(str(tmp_path / name / "adapter/adapters.safetensors")) for name in "ab")
    assert first.keys() < second.keys()
    assert all(mx.array_equal(first[name], second[name]) for name in first)

    mx.save_safetensors(str(tmp_path / "a/adapter/adapters.safetensors"), {"stray.lora_a": mx.zeros(2)})
    assert "has no stray.lora_a" in tiller("run", toml, set=start, status=2).output


def test_full_weights_export_as_a_whole_model(tiller, tmp_path, vision_model):
    changes = {"lora.rank": 0, "lora.vision": True, "train.save_adapter": True}
    tiller("run", write_vision_project(tmp_path, vision_model, changes), "--dir", tmp_path / "run")
    assert changed_sides(tmp_path / "run") == {"language", "vision"}
    exported = logits_in_plain_mlx_vlm(tmp_path / "run/adapter")
    np.testing.assert_allclose(exported, logits_of_the_policy(tmp_path / "run"), atol=1e-4)


@pytest.mark.parametrize(("architecture", "quantised"), [("qwen3_5", False), ("glm_ocr", True)])
@pytest.mark.slow
def test_half_precision_trains_too(tiller, tmp_path, architecture, quantised):
    model = write_vision_model(tmp_path / "model", architecture, quantised)
    changes = {"model.dtype": "bfloat16", "lora.vision": True, "train.steps": 1, "train.eval_every": 0}
    output = tiller("run", write_vision_project(tmp_path, model, changes), "--dir", tmp_path / "run").stdout
    assert "plain path" not in output
    assert changed_sides(tmp_path / "run", 1) == {"language", "vision"}


def test_a_text_model_refuses_images_unless_told_to_leave_them_out(tiller, tmp_path, chat_model):
    toml = write_vision_project(tmp_path, chat_model, {"data.columns.answer": "text", "train.steps": 1})
    assert "is a text model" in tiller("run", toml, status=2).output
    tiller("run", toml, "--dir", tmp_path / "run", set=["data.images=false"])
    assert tiller.json("rollouts", tmp_path / "run")[0]["images"] == []


def test_a_session_stored_before_images_were_read_goes_on_without_them(tiller, tmp_path, chat_model):
    changes = {"data.columns.answer": "text", "data.images": False, "train.steps": 1}
    run = tmp_path / "run"
    tiller("run", write_vision_project(tmp_path, chat_model, changes), "--dir", run)
    for name, setting in {"journal.jsonl": '"images":false,', "session.toml": "images = false\n"}.items():
        stored = (run / name).read_text().replace('"images": false, ', '"images":false,')
        assert setting in stored
        (run / name).write_text(stored.replace(setting, ""))
    tiller("resume", run, set=["train.steps=2"])
    assert len(tiller.json("metrics", run)) == 2


@pytest.mark.parametrize(("architecture", "library"), [("qwen3_5", "mlx-lm"), ("idefics3", "mlx-vlm")])
def test_a_vision_model_trains_on_text_alone(tiller, tmp_path, architecture, library):
    model = write_vision_model(tmp_path / "model", architecture)
    tiller("run", write_project(tmp_path / "project", model, {"train.steps": 1}), "--dir", tmp_path / "run")
    [report] = tiller.json("export", tmp_path / "run", "--to", tmp_path / "adapter")
    assert (report["library"], report["change_from_start"] > 0) == (library, True)


def test_prompts_that_never_fit_say_how_to_shrink_the_images(tiller, tmp_path, vision_model):
    toml = write_vision_project(tmp_path, vision_model, {"data.max_prompt_length": 20})
    assert "data.image_splitting = false" in tiller("run", toml, status=2).output


@pytest.mark.slow
def test_the_latex_ocr_preset_runs_as_written_but_for_its_downloads(tiller, tmp_path):
    from datasets import Dataset

    rows = [{"image": writing(f"x+{n}"), "text": f"x + {n}"} for n in range(30)]
    Dataset.from_list(rows).to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    model, run = write_vision_model(tmp_path / "model", "qwen3_5"), tmp_path / "run"
    stand_ins = [f"model.name={model}", f"data.source={tmp_path / 'hub'}", "method.max_completion_length=6"]
    tiller("run", "latex-ocr", "--dir", run, set=stand_ins)
    metrics = tiller.json("metrics", run)
    assert (len(metrics), metrics[-1]["eval"]["rows"]) == (10, 5)
    assert {row["answer"] for row in tiller.json("rollouts", run)} <= {row["text"] for row in rows[:20]}
    keys = json.loads((run / "adapter/adapter_config.json").read_text())["lora_parameters"]["keys"]
    assert {key.partition(".")[0] for key in keys} == {"language_model", "vision_tower"}
    assert "def latex" in (run / "rewards/current/latex.py").read_text()
    assert load_settings(run / "session.toml").lora.alpha == 16


@pytest.mark.parametrize(("name", "content"), [("metadata.jsonl", ""), ("metadata.csv", "file_name,text\n")])
def test_a_metadata_file_with_no_rows_says_so(tiller, tmp_path, vision_model, name, content):
    toml = write_vision_project(tmp_path, vision_model)
    (tmp_path / "images/metadata.jsonl").unlink()
    (tmp_path / "images" / name).write_text(content)
    assert "there are no rows" in tiller("run", toml, status=2).output
