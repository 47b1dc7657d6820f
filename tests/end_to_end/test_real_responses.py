"""SmolLM2-135M-Instruct, from the hub."""

import json

import pytest

from sessions.store.session import Session
from tests.builders.real_models import shallow_copy
from tests.builders.text import FIXTURES

pytestmark = pytest.mark.slow
EXPECTED = json.loads((FIXTURES / "pairs_expected.json").read_text())


def one_step(tiller, tmp_path, method, source, *assignments):
    (tmp_path / "run.toml").write_text(f"""
        model.name = "{EXPECTED["model"]}"
        data = {{ source = "{source}", holdout = 0 }}
        method.name = "{method}"
        train = {{ steps = 1, batch_size = 4 }}
    """)
    tiller("run", tmp_path / "run.toml", set=assignments)
    return tiller.json("metrics", "run-1")[0], tiller.json("rollouts", "run-1")


@pytest.mark.parametrize("method", EXPECTED["first_loss"])
def test_the_first_loss_is_that_of_transformers(tiller, tmp_path, method):
    scale = ["method.loss_scale=last_round"] * (method == "sft")
    metrics, rollouts = one_step(tiller, tmp_path, method, FIXTURES / "pairs.jsonl", "model.dtype=float32", *scale)
    assert metrics["loss"] == pytest.approx(EXPECTED["first_loss"][method], abs=1e-3)
    rows = map(json.loads, (FIXTURES / "pairs.jsonl").read_text(encoding="utf-8").splitlines())
    expected = {
        row[side]: (known[f"{side}_tokens"], known[f"{side}_logprob"])
        for row, known in zip(rows, EXPECTED["rows"], strict=True)
        for side in ["chosen", "rejected"][: 1 if method == "sft" else 2]
    }
    assert {row["completion"] for row in rollouts} == set(expected)
    for row in rollouts:
        assert (row["tokens"], sum(row["logprobs"])) == pytest.approx(expected[row["completion"]], abs=5e-3)


@pytest.mark.parametrize(
    ("method", "name"), [("dpo", "sharegpt_pairs.json"), ("kto", "labelled_messages.json"), ("sft", "alpaca_zh.json")]
)
def test_llama_factorys_files_train_with_no_mapping(tiller, tmp_path, shared_inputs, method, name):
    model = f"model.name={shallow_copy(EXPECTED['model'], tmp_path / 'model', blocks=2)}"
    metrics, rollouts = one_step(tiller, tmp_path, method, shared_inputs / name, "train.batch_size=2", model)
    assert (metrics["grad_norm"] > 0, metrics["skipped_rows"]) == (True, 0)
    written = json.dumps(json.loads((shared_inputs / name).read_text(encoding="utf-8")))
    assert all(json.dumps(row["completion"]) in written for row in rollouts)


@pytest.mark.parametrize(("preset", "figure", "gain"), [("dpo", "margin", 0.3), ("gkd", "divergence", -0.002)])
def test_a_few_steps_of_a_preset_move_its_figure(tiller, tmp_path, preset, figure, gain):
    tiller("run", preset, "--dir", tmp_path / "run", set=["train.steps=4", "data.holdout=8"])
    before, after = (row[figure] for row in Session(tmp_path / "run").evaluations.rows())
    assert (after - before) / gain > 1
