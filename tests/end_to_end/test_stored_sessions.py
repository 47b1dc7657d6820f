"""Sessions that earlier releases stored.

Those of c087920 are the scenarios of `benchmarks/scenarios.py`, a fork, and a killed run. Those of 24c6f1b, under
`released`, use the same models, on rows and settings that are read otherwise in a new run.
"""

import json
import tarfile

import pytest

from sessions.editing.earlier_runs import adapter_of
from sessions.store.session import Session
from tests.builders.marks import slow_after
from tests.builders.sessions import numbers_apart
from tests.builders.text import FIXTURES

METHODS = "dpo ppo grpo gspo dapo dr_grpo sft cpo simpo orpo kto gkd reward disco gspo_lab"
OTHERS = (
    "divided divided-ppo tracked-kl full-weights reward-model turns images image-pairs image-turns fork sweep/seed-1"
)
RELEASED = "choices choices-fork deleted-settings map environment judged-images"
NAMES = [*slow_after(2, f"{METHODS} {OTHERS}".split()), *slow_after(1, [f"../released/{n}" for n in RELEASED.split()])]
EDITS_AFTER_STEP_2 = {"fork": ["rewards.vowels.weight=2"], "../released/choices": ["train.learning_rate=0.02"]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """They were stored under /stored, and name their models and data by that path."""
    folder = tmp_path_factory.mktemp("stored")
    for name in ("format-1", "24c6f1b"):
        with tarfile.open(FIXTURES / f"{name}-sessions.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    for pattern in ("**/journal.jsonl", "**/session.toml", "released/*/*.jsonl"):
        for path in folder.glob(pattern):
            path.write_text(path.read_text().replace("/stored/", f"{folder}/"))
    adapter = folder / "inputs" / "reward-run" / "adapter_config.json"
    adapter.write_text(adapter.read_text().replace("/stored/", f"{folder}/"))
    return folder / "sessions"


def assert_same_to_rounding(ours, theirs):
    numbers, ours = ([], []), [dict(row) for row in ours]
    gaps = [row.pop("logprob_gap", None) for row in ours]  # The releases did not measure it.
    assert all(gap is None or gap < 1e-4 for gap in gaps)
    assert numbers_apart(ours, numbers[0]) == numbers_apart(list(theirs), numbers[1])
    assert numbers[0] == pytest.approx(numbers[1], rel=2e-3, abs=2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole_forks_to_the_releases_own_results_and_resumes(tiller, stored, tmp_path, name):
    run, fork = stored / name, tmp_path / "fork"
    # The reward model's config names its base by path, so here it has another digest.
    options = ["--accept-changes"] if name == "reward-model" else []
    metrics, rollouts = history = tiller.history(run)
    assert [row["step"] for row in metrics] == [1, 2, 3, 4]
    assert {row["step"] for row in rollouts} == {1, 2, 3, 4}
    tiller("fork", run, "--step", 2, "--dir", fork, set=EDITS_AFTER_STEP_2.get(name, []))
    tiller("resume", fork, *options)
    redone = tiller.history(fork)
    assert_same_to_rounding(redone[0], metrics)
    assert_same_to_rounding(*([row | {"images": len(row["images"])} for row in rows] for rows in (redone[1], rollouts)))
    tiller("resume", run, *options, set=["train.steps=5"])
    resumed = tiller.history(run)
    assert (resumed[0][:4], resumed[1][: len(rollouts)], resumed[0][4]["step"]) == (*history, 5)


def test_a_killed_run_goes_back_to_its_checkpoint_and_repeats_its_steps(tiller, stored):
    before = tiller.history(stored / "killed")[0]
    assert "Going back from step 3" in tiller("resume", stored / "killed").stdout
    after = tiller.history(stored / "killed")[0]
    assert len(after) == 9
    assert_same_to_rounding(after[:3], before)


@pytest.mark.slow
def test_a_sweep_forks_and_resumes_as_one(tiller, stored, tmp_path):
    tiller("fork", stored / "sweep", "--step", 2, "--dir", tmp_path / "sweep")
    tiller("resume", tmp_path / "sweep")
    assert_same_to_rounding(*(tiller.history(folder / "sweep" / "seed-0")[0] for folder in (tmp_path, stored)))


def test_a_checkpoint_that_does_not_say_what_its_adapter_is_on_can_be_started_from(stored):
    config = json.loads((adapter_of(Session(stored / "sft"), "model.adapter") / "adapter_config.json").read_text())
    # 24c6f1b wrote that down, for the same model and adapter.
    _, values = Session(stored.parent / "released" / "map").checkpoints.files(4)
    written = json.loads(values.read_text())["adapter_config"]
    # It left out the layers, since all of them are adapted. The migration names each one that has weights.
    layers = [f"mlp.{name}_proj" for name in ("down", "gate", "up")] + [f"self_attn.{name}_proj" for name in "koqv"]
    written["lora_parameters"]["keys"] = layers
    assert config == written | {"model": str(stored.parent / "inputs" / "text")}
