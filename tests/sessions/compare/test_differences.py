from statistics import fmean

import pytest

import tiller as api
from engine.core.intervals import paired_interval, with_seeds
from sessions.store.session import Session
from tests.builders.text import write_project

HAS_A_VOWEL = "def vowels(response, truth):\n    return float(any(letter in response for letter in 'aeiou'))\n"


def test_seeds_widen_an_interval_and_never_narrow_it():
    change = {"value": 0.1, "low": 0.07, "high": 0.13}
    assert with_seeds(change, [[0.3], [0.4]]) == change
    assert with_seeds(change, [[0.3, 0.3], [0.4, 0.4]]) == pytest.approx(change)
    # A pooled deviation of 0.1 / √2, with two degrees of freedom.
    assert with_seeds(change, [[0.25, 0.35], [0.35, 0.45]])["high"] == pytest.approx(0.1 + 0.3057, abs=1e-4)


@pytest.mark.slow
def test_a_repeat_has_the_final_rewards_and_is_pooled_and_paired(tiller, tmp_path, chat_model):
    changes = {"curriculum": None, "train.success": "vowels", "train.steps": 1, "data.holdout": 8}
    toml = write_project(tmp_path, chat_model, changes)
    tiller("run", toml, "--name", "edited")
    (tmp_path / "rewards.py").write_text(HAS_A_VOWEL)
    tiller("resume", "edited", "--reload-rewards", set=["train.steps=2", "train.learning_rate=0.05"])
    (tmp_path / "rewards.py").unlink()
    assert "final settings" in tiller("run", "edited", set=["seed=1"]).output
    first, repeat = (Session(api.open(name).folder) for name in ("edited", "edited-1"))
    assert repeat.settings == first.settings.model_copy(update={"seed": 1})
    assert repeat.reward_code() == {"rewards.py": HAS_A_VOWEL}
    other = api.train(api.open("edited"), name="other", changes={"train.learning_rate": 0}, progress=False)

    alone, pooled = api.compare(other, "edited", "edited-1")
    assert (alone["difference"], alone["edits"], pooled["seeds"]) == (None, [], [0, 1])
    edit = {"changes": {"train.learning_rate": 0.05, "train.steps": 2}, "files": ["rewards.py"]}
    assert pooled["edits"] == [{"run": "edited", "step": 2} | edit]
    base, *seeds = (
        [row["reward"] for row in api.open(name).rollouts(2, held_out=True)] for name in ("other", *pooled["names"])
    )
    over_rows = paired_interval([fmean(now) - then for then, *now in zip(base, *seeds, strict=True)])
    found = pooled["difference"]
    assert (found["figure"], found["rows"], found["value"]) == ("pass@1", 8, pytest.approx(over_rows["value"]))
    assert found["low"] <= over_rows["low"] < over_rows["high"] <= found["high"]
    said = tiller("compare", "other", "edited").stdout
    assert "on 8 paired rows" in said
    assert "edited was edited from step 2: rewards.py, train.learning_rate = 0.05" in said
