import csv
import json

import mlx.core as mx
import mlx_lm
import mlx_vlm
import numpy as np
import pytest

from engine.core.control import Control
from sessions.editing.edits import check_edit
from sessions.results.export_rows import training_rows
from sessions.store.revisions import Edit
from sessions.store.writer import Writer
from tests.builders.text import group_of, new_session, trained_logits, write_model, write_project
from tests.builders.vision import write_vision_project


def exported(tiller, tmp_path, kind, *options, run="run"):
    tiller("export", run, "--as", kind, "--to", tmp_path / f"{kind}.jsonl", *options)
    return [json.loads(line) for line in (tmp_path / f"{kind}.jsonl").read_text().splitlines()]


def test_pairs_and_best_rows_leave_out_what_would_teach_the_wrong_thing(tiller, written, tmp_path):
    pairs = exported(tiller, tmp_path, "pairs")
    assert [(row["chosen"], row["rejected"]) for row in pairs] == [("bbb", "a"), ("aa", "A"), ("ccc", "c")]
    assert pairs[2] == {
        **{"prompt": [{"role": "user", "content": "Say c."}], "system": "Be brief.", "bucket": "y"},
        **{"chosen": "ccc", "rejected": "c", "step": 3, "reward": 3},
    }
    assert "train.success=NAME" in tiller("export", "run", "--as", "sft", "--to", tmp_path / "no", status=2).output
    by_reward = exported(tiller, tmp_path, "sft", "--min-reward", 2, "--steps", "-2")
    assert [row["completion"] for row in by_reward] == ["bbb", "aa"]
    assert "already exists" in tiller("export", "run", "--as", "sft", "--to", tmp_path / "sft.jsonl", status=2).output
    refused = tiller("export", "run", "--as", "sft", "--min-reward", 99, "--to", tmp_path / "none.jsonl", status=2)
    assert ("no group qualifies" in refused.output, list(tmp_path.glob("none*"))) == (True, [])


def test_sft_rows_pass_by_the_reward_that_compares_with_the_answer(tiller, tmp_path, chat_model):
    code = "def style(response): return 0\ndef right(response, answer): return response == answer\n"
    rewards = [{"name": name, "file": "rewards.py"} for name in ("style", "right")]
    session = new_session(tmp_path / "project", chat_model, {"rewards": rewards, "curriculum": None}, code)
    # Each completion has its scores for style and for being right.
    scores = [{"wrong": (5, 0), "plain": (0, 1), "neat": (1, 1)}, {"bad": (1, 0), "unscored": (2, None)}]
    groups = [group_of(list(each)) for each in scores]
    for group, of_group in zip(groups, scores, strict=True):
        group.reward_version = 1
        for rollout, (style, right) in zip(group.rollouts, of_group.values(), strict=True):
            rollout.rewards, rollout.reward = {"style": style, "right": right}, style + (right or 0)
    with Writer(session) as writer:
        writer.append_step({"step": 1}, groups)
    assert [row["completion"] for row in exported(tiller, tmp_path, "sft", "--min-reward", 0)] == ["neat"]
    mended = Edit(code={"rewards.py": code.replace("response ==", "response.strip() ==")})
    with Writer(session) as writer:
        writer.commit(check_edit(session, mended, Control()).proposal)
    assert [len(list(training_rows(session, steps, None, False))) for steps in [(None, None), (1, 1)]] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [("pairs", "dpo"), ("sft", "sft")])
@pytest.mark.parametrize("sees", [False, True], ids=["text", "images"])
def test_dpo_and_sft_read_them_back_as_the_same_prompts(tiller, tmp_path, chat_model, vision_model, kind, method, sees):
    changes = {"data.system": "be brief.", "method.max_completion_length": 60, "train.eval_every": 0, "train.steps": 2}
    toml = (
        write_vision_project(tmp_path, vision_model, changes) if sees else write_project(tmp_path, chat_model, changes)
    )
    tiller("run", toml, set=["method.num_generations=6", "rewards.vowels.weight=-1", *["rewards.cer="] * sees])
    rows = exported(tiller, tmp_path, kind, "--min-reward", -99, run="run-1")
    originals = [path.read_bytes() for path in tmp_path.glob("images/*.png")]
    assert all((tmp_path / row["images"][0]).read_bytes() in originals for row in rows if sees)
    assert str(tmp_path) not in json.dumps(rows)
    unset = ["data.system=", "data.instruction=", "data.holdout=0", "train.steps=1", f"train.batch_size={len(rows)}"]
    tiller("run", toml, set=[f"method.name={method}", f"data.source={tmp_path / kind}.jsonl", *unset])
    sampled, read = (
        {(row["model_input"], row["completion"]) for row in tiller.json("rollouts", run)} for run in ("run-1", "run-2")
    )
    assert rows
    assert read <= sampled


def test_metrics_as_a_table(tiller, written, tmp_path):
    written.evaluations.append([{"step": 2, "pass_at_1": {"=1+1, x": 0.5}, "returns": [1, 2]}])
    tiller("export", "run", "--as", "csv", "--to", tmp_path / "metrics.csv")
    assert (tmp_path / "metrics.csv").read_text() == tiller("metrics", "run", "--csv").stdout
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [(row["rewards.vowels"], row["eval.pass_at_1.=1+1, x"], row["eval.returns"]) for row in rows] == [
        ("1", "", ""),
        ("2", "0.5", "[1, 2]"),
        ("3", "", ""),
    ]


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.slow
def test_a_fused_model_needs_neither_its_base_nor_an_adapter(tiller, tmp_path, quantised):
    base, tokens = write_model(tmp_path / "base", quantised=quantised), [[1, 5, 9, 12]]
    tiller("run", write_project(tmp_path, base, {"train.learning_rate": 1e-2}), "--dir", tmp_path / "run")
    trained, started = trained_logits(tmp_path / "run", tokens), np.array(mlx_lm.load(str(base))[0](mx.array(tokens)))
    tiller("export", "run", "--as", "fused", "--to", tmp_path / "fused")
    assert not list((tmp_path / "fused").glob("adapter*"))
    fused = np.array(mlx_lm.load(str(tmp_path / "fused"))[0](mx.array(tokens)))
    assert np.abs(fused - trained).max() < 1e-4 < 0.05 < np.abs(fused - started).max()


@pytest.mark.slow
def test_a_vision_model_fuses_both_sides(tiller, tmp_path, vision_model):
    tiller("run", write_vision_project(tmp_path, vision_model, {"lora.vision": True}))
    [report] = tiller.json("export", "run-1", "--as", "fused", "--to", tmp_path / "fused")
    assert report["reload_difference"] < 1e-4 < 0.01 < report["change_from_start"]
    assert not any("lora_a" in module for module in mlx_vlm.load(str(tmp_path / "fused"))[0].modules())
