import hashlib
from pathlib import Path
from statistics import fmean

import pytest

import presets
from engine.core.control import Control
from engine.rewards.scorer import Scorer
from engine.settings.loading import load_settings
from engine.tasks.addition import BUCKETS
from sessions.store.home import find_session
from tests.builders.responses import NAMES
from tests.builders.text import group_of

BUNDLED = Path(presets.__file__).parent / "bundled"


@pytest.mark.parametrize(
    ("name", "answer", "good", "bad"),
    [
        ("addition", "12", "12", "13"),
        ("short-answers", "Paris", "Paris.", "The capital of France is Paris."),
        ("gsm8k", "6 × 12 = 72\n#### 72", "It is 72.\n#### 72", "It is 72."),
        ("latex-ocr", r"\frac{a}{b}", r"\frac{a}{6}", "a/b"),
        ("latex-ocr-small", r"y = \sin(2x)", r"y=\sin(2x)", "y=sin(2x)"),
    ],
)
def test_each_presets_rewards_prefer_what_it_describes(name, answer, good, bad):
    scorer = Scorer(load_settings(presets.find_toml(name)))
    [group] = scorer.score([group_of([good, bad], answer)], Control())
    scorer.close()
    assert group.rollouts[0].advantage > 0


@pytest.mark.parametrize("name", NAMES)
def test_each_alignment_method_has_a_preset_of_its_name(name):
    assert load_settings(presets.find_toml(name)).method.name == name


def test_presets_are_listed_with_a_summary(tiller):
    names = ["addition", "gsm8k", "latex-ocr", "latex-ocr-small", "short-answers", *NAMES]
    names += ["addition-arms", "calculator", "code", "disco-cartpole", "gspo-lab", "guess", "reward-hacking"]
    names += ["reverse-words"]
    assert [row["name"] for row in tiller.json("presets")] == sorted(names)
    assert all(row["download"] and row["purpose"] != "Your own" for row in tiller.json("presets"))
    assert tiller("presets").stdout.split()[:4] == ["First", "steps", "addition", "nothing"]


def test_the_files_that_stored_sessions_name_never_change():
    files = [path for path in BUNDLED.rglob("[!.]*") if path.is_file()]
    digests = {str(path.relative_to(BUNDLED)): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}
    assert digests == {
        "addition-student/config.json": "586c9feb7d8d0e14",
        "addition-student/model.safetensors": "78df0c9facfc8154",
        "addition-student/tokenizer.json": "1bbfccd5f3ae06db",
        "addition-student/tokenizer_config.json": "004adf6c24302068",
        "answer-labels.jsonl": "1aeb2121fae644a9",
        "answer-pairs.jsonl": "e45a0b597a36e9b8",
        "answer-sentences.jsonl": "cd21a716f66ba272",
        "guess-student/config.json": "9ba4535ba2a7ff6e",
        "guess-student/model.safetensors": "160d3449ed292800",
        "guess-student/tokenizer.json": "9a48abd2b6c424b0",
        "guess-student/tokenizer_config.json": "a25d90f4bfe3494e",
        "products.jsonl": "8ec9e0aec1fa7c3e",
        "short-answers.jsonl": "d5c9b980a7945c08",
        "small-functions.jsonl": "5c58fcf819221017",
    }
    assert sum(path.stat().st_size for path in (BUNDLED / "addition-student").iterdir()) < 1_000_000


@pytest.mark.slow
def test_addition_starts_learning_at_once(tiller):
    tiller("run", "addition", set=["train.steps=20"])
    before, after = (tiller.json("eval", "addition-1", "--step", step)[0]["reward"] for step in (0, 20))
    assert after > before + 0.03


@pytest.mark.slow
def test_addition_learns_leaves_the_hopeless_bucket_and_raises_no_diagnosis(tiller):
    tiller("run", "addition", "--headless")
    evaluations = {row["step"]: row["pass_at_1"] for row in find_session("addition-1").evaluations.rows()}
    before, after = evaluations[0], evaluations[200]
    assert list(before) == list(after) == ["1+1", "2+1", "1+2", "2+2", "3+1"]
    assert fmean(after[name] - before[name] for name in BUCKETS[1:4]) >= 0.2
    assert fmean(row["bucket"] == "3+1" for row in tiller.json("rollouts", "addition-1", "--steps", "-200")) < 0.1
    assert tiller.json("diagnose", "addition-1") == []
