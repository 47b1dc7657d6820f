import json

import pytest

from sessions.store.session import Session

TABLE = [
    (0, 0.5, 1, 1, 0),
    (0.062338, 0.544079, 0.911841, 1.088159, 0),
    (0.123243, 0.587146, 0.825708, 1.174292, 0),
    *[(0.141421, 0.627986, 0.744028, 1.255972, 0.5)] * 3,
]


def as_in_the_table(row):
    return row["objective"], row["exact_expected_reward"], row["ratios"][0], row["ratios"][3], row["flat_fraction"]


@pytest.mark.parametrize("is_bare", [False, True], ids=["the preset", "only the method's name"])
def test_the_lab_gives_the_published_table(tiller, tmp_path, is_bare):
    (tmp_path / "lab.toml").write_text('method.name = "gspo_lab"')
    tiller("run", tmp_path / "lab.toml" if is_bare else "gspo-lab", "--dir", tmp_path / "run")
    rows = tiller.json("metrics", tmp_path / "run")
    assert [row["updates"] for row in rows] == [0, 1, 2, 3, 4, 5]
    for row, expected in zip(rows, TABLE, strict=True):
        assert as_in_the_table(row) == pytest.approx(expected, abs=1e-6)
    assert rows[-1]["flat"] == [True, False, False, True]
    assert rows[1]["exact_expected_reward"] == pytest.approx(1 / (1 + 2.718281828459045 ** -(0.125 * 2**0.5)), abs=1e-8)


def test_the_report_holds_the_whole_lab(tiller, tmp_path):
    tiller("run", "gspo-lab")
    tiller("export", "gspo-lab-1", "--to", tmp_path / "out")
    tiller("export", "gspo-lab-1", "--to", tmp_path / "one.json")
    assert "already exists" in tiller("export", "gspo-lab-1", "--to", tmp_path / "one.json", status=2).output
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report == json.loads((tmp_path / "one.json").read_text())
    assert (report["responses"], report["rewards"]) == (["00", "01", "10", "11"], [0, 0.5, 0.5, 1])
    assert report["advantages"] == pytest.approx([-(2**0.5), 0, 0, 2**0.5])
    assert (report["settings"]["method"]["epsilon"], report["settings"]["train"]["learning_rate"]) == (0.2, 0.5)
    assert list(map(as_in_the_table, report["rows"])) == list(
        map(as_in_the_table, tiller.json("metrics", "gspo-lab-1"))
    )
    assert str(tmp_path) not in json.dumps(report)
    assert tiller.json("eval", "gspo-lab-1")[0]["exact_expected_reward"] == pytest.approx(0.627986, abs=1e-6)


def test_a_wider_band_sets_flat_responses_pulling_again_and_a_fork_keeps_the_old_one(tiller, tmp_path):
    tiller("run", "gspo-lab", set=["train.steps=4"])
    tiller("fork", "gspo-lab-1", "--step", 2, "--dir", tmp_path / "fork", set=["train.steps=6"])
    tiller("resume", "gspo-lab-1", set=["train.steps=5", "method.epsilon=0.5", "train.learning_rate=0.25"])
    edited = tiller.json("metrics", "gspo-lab-1")[-1]
    assert (edited["flat_fraction"], edited["ratios"][3]) == (0, pytest.approx(1.2940, abs=1e-3))
    tiller("resume", tmp_path / "fork")
    tiller("run", "gspo-lab")
    assert tiller.history(tmp_path / "fork") == tiller.history("gspo-lab-2")


def test_grpo_parts_from_gspo_when_a_responses_tokens_are_pulled_apart(tiller, tmp_path):
    tiller("run", "gspo-lab", "--dir", tmp_path / "run", set=["train.steps=1"])
    (tmp_path / "run/rewards/current/lab.py").write_text("def mean_of_bits(response, truth): return int(response[0])")
    assert "Rewards v2" in tiller("resume", tmp_path / "run", set=["train.steps=9"]).output
    last = Session(tmp_path / "run").metrics.last()
    assert last["advantages"] == pytest.approx([-1, -1, 1, 1])
    # The second bit is never pulled. GRPO stops once the first's own ratio passes 1.2, and GSPO once its root does.
    assert [ratios[1] for ratios in last["grpo"]["ratios"]] == pytest.approx([1] * 4)
    assert 1.2 < last["grpo"]["ratios"][3][0] < 1.3 < 1.44 < last["ratios"][3] ** 2
    assert last["exact_expected_reward"] == pytest.approx(last["ratios"][3] ** 2 / 2)
    assert (last["flat_fraction"], last["grpo"]["flat_fraction"]) == (1, 0.5)
