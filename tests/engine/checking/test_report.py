import shutil

import mlx.core as mx
import pytest

from engine.checking.report import check
from engine.core.control import Control
from engine.models.memory.costs import KNOWN_ARCHITECTURES
from engine.settings.loading import changed, load_settings
from sessions.results.checking import _marked
from tests.builders.agents import write_disco_project
from tests.builders.responses import rewritten, write_method_project
from tests.builders.text import write_model, write_project, write_rows
from tests.builders.vision import write_vision_model, write_vision_project


def test_it_shows_what_a_run_then_does_without_the_weights(tiller, tmp_path, chat_model):
    model = shutil.copytree(chat_model, tmp_path / "model")
    toml = write_project(
        tmp_path, model, {"data.max_prompt_length": 15, "method.max_completion_length": 3, "data.holdout": 0}
    )
    tiller("run", toml, set=["train.steps=1"])
    stored = sum(weight.nbytes for weight in mx.load(str(model / "model.safetensors")).values())
    (rewritten(model, dtype="float32") / "model.safetensors").unlink()
    [report] = tiller.json("check", toml)
    assert report["columns"] == {"prompt": "prompt", "answer": "answer", "bucket": "bucket"}
    assert report["example"]["spans"] == [[["<s>u:say 0?<|end|>a:", 0], [None, 1]]]
    lengths = [len(f"say {'ab' * (n % 4)}{n}?") + 6 for n in range(14)]
    prompts, answers = report["tokens"]["prompt"], report["tokens"]["answer"]
    assert (prompts["least"], prompts["most"], prompts["over"]) == (
        min(lengths),
        max(lengths),
        sum(n > 15 for n in lengths),
    )
    assert (answers["most"], answers["over"]) == (4, 14)
    assert list(report["rewards"]["vowels"]["means"].values()) == pytest.approx([0.3, 0.3, 0])
    assert report["memory"]["parts"]["weights"] == stored
    assert len(tiller.json("list")) == 1


def test_it_marks_trained_tokens_by_their_weight(tiller, tmp_path, chat_model):
    turns = ["hi", "ab", "go", "cd"]
    rows = [
        {
            "messages": [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(turns)],
            "note": 1,
        }
    ]
    changes = {"data.holdout": 0}
    output = tiller("check", write_method_project(tmp_path, chat_model, "sft", changes, rows)).stdout
    assert "u:hi<|end|>a:⟦ab<|end|>⟧u:go<|end|>a:⟦cd<|end|>⟧" in output
    assert _marked([("a", 0), ("b", 2), ("\x1b", 1)], "") == "a⟦b⟧×2⟦\\x1b⟧"
    assert "prompt ← messages" in output
    assert "Rewards" not in output


def test_it_sees_the_flaw_of_the_reward_hacking_preset_and_too_little_memory(tiller, monkeypatch):
    monkeypatch.setattr("engine.checking.report.memory_limit_bytes", lambda: 10**6)
    warnings = [line for line in tiller("check", "reward-hacking").stdout.splitlines() if line.startswith("!")]
    assert "prefers another row's answer" in warnings[-2]
    assert "That is too much" in warnings[-1]
    assert "\n!" not in tiller("check", "addition-arms", set=["data.limit=99"]).stdout.partition("Memory")[0]


def test_the_estimate_counts_packing_and_other_models(tiller, tmp_path, chat_model):
    def parts(toml):
        return tiller.json("check", toml)[0]["memory"]["parts"]

    whole = parts(write_method_project(tmp_path, chat_model, "gkd"))
    assert whole["teacher model"] > whole["weights"] / 2
    assert (
        parts(write_project(tmp_path, write_model(tmp_path / "packed", quantised=True)))["weights"]
        < whole["weights"] / 5
    )


@pytest.mark.parametrize(
    ("changes", "copies"),
    [({}, 0), ({"method.beta": 0.1}, 1), ({"method.track_kl": True, "train.replay": 0.1}, 2)],
)
def test_the_estimate_counts_the_copies_that_full_weights_need(tmp_path, chat_model, changes, copies):
    settings = load_settings(write_project(tmp_path, chat_model, changes | {"lora.rank": 0}))
    parts = check(settings, Control())["memory"]["parts"]
    assert parts.get("starting weights", 0) == copies * parts["weights"]


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_5"])
@pytest.mark.slow
def test_an_images_slots_are_counted(tiller, tmp_path, architecture):
    toml = write_vision_project(tmp_path, write_vision_model(tmp_path / "model", architecture), {"lora.vision": True})
    [report] = tiller.json("check", toml)
    tiller("run", toml, set=["train.steps=1", "train.eval_every=0", "data.limit=1", "data.holdout=0"])
    seen = tiller.json("rollouts", "run-1")[0]["model_input"]
    assert "×" in seen
    assert (
        tiller.json("check", toml, "--set", "data.limit=1", "--set", "data.holdout=0")[0]["example"]["spans"][0][0][0]
        == seen
    )
    assert report["columns"]["image"] == "file_name"


def test_what_would_stop_a_run_stops_the_check(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, reward_code="def vowels(a, b): return oops")
    assert "NameError" in tiller("check", toml, status=2).output
    write_rows(tmp_path / "rows.jsonl", [{"riddle": "?"}] * 9)
    assert "found the columns riddle" in tiller("check", toml, status=2).output
    assert "step_reward 1.00" in tiller("check", write_disco_project(tmp_path)).stdout
    assert (
        "discrete" in tiller("check", tmp_path / "agent.toml", set=["method.environment=Pendulum-v1"], status=2).output
    )


def test_an_unknown_vision_architecture_is_probed_and_the_plain_path_is_estimated_as_larger(
    tmp_path, vision_model, monkeypatch
):
    monkeypatch.delitem(KNOWN_ARCHITECTURES, "idefics3")
    settings = load_settings(write_vision_project(tmp_path, vision_model, {"method.num_generations": 8}))
    fast, plain = (check(changed(settings, {"train.fast_paths": paths}), Control())["memory"] for paths in (None, []))
    assert plain["parts"]["activations"] > fast["parts"]["activations"] > 0
