import pytest

from sessions.store.session import Session
from tests.builders.episodes import ECHO, write_episodes
from tests.builders.sessions import LENGTH
from tests.builders.text import VOWELS, write_project

COUNTS = ("groups", "best_changed", "sign_flips", "ties_broken", "ties_made")


def everything_in(session):
    return {path: path.read_bytes() for path in session.folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (LENGTH, (5, 0, 0, 0, 0)),
        ("def vowels(response, truth): return 5 + 0.1 * len(response)", (5, 0, 0, 0, 0)),
        # Two completions stand at their group's mean, and one group is tied.
        ("vowels = lambda response, truth: -len(response)", (5, 4, 10, 0, 0)),
        ("def vowels(completions, answer, **_): return [a == b for a, b in zip(completions, answer)]", (5, 2, 4, 1, 2)),
        ("from tiller import exact_match_reward as vowels", (5, 4, 9, 1, 0)),
    ],
)
def test_it_counts_what_would_change_and_changes_nothing(tiller, written, tmp_path, code, expected):
    (tmp_path / "new.py").write_text(code)
    before = everything_in(written)
    [found] = tiller.json("rescore", "run", "--rewards", tmp_path / "new.py")
    assert tuple(found[key] for key in COUNTS) == expected
    assert bool(found["largest"]) == any(expected[1:])
    assert everything_in(written) == before


def test_the_largest_changes_and_the_curve_have_old_beside_new(tiller, written):
    [found] = tiller.json("rescore", "run", "--steps", "3", "--set", "rewards.vowels.weight=-2")
    assert found["steps"] == [{"step": 3, "old": 2, "new": -4}]
    assert found["largest"][0]["rollouts"][2] == {"completion": "ccc", "old": 3, "new": -6}
    assert "1 of 1 groups change" in tiller("rescore", "run", "--steps", "3", set=["rewards.vowels.weight=-2"]).stdout


def test_unscored_completions_are_counted_and_left_out_of_the_means(tiller, written, tmp_path):
    (tmp_path / "new.py").write_text(
        "def vowels(response, trainer_state): return 4 if (response, trainer_state.global_step) == ('ccc', 2) else None"
    )
    [found] = tiller.json("rescore", "run", "--rewards", tmp_path / "new.py")
    assert [row["new"] for row in found["steps"]] == [None, None, 4]
    said = tiller("rescore", "run", "--rewards", tmp_path / "new.py").stdout
    assert "→ 4." in said
    assert f"0 before, and {found['rollouts'] - 1} now" in said


@pytest.mark.slow
def test_episodes_whose_replay_differs_are_left_out_with_the_cause(tiller, tmp_path, chat_model):
    toml = write_episodes(tmp_path / "project", chat_model, changes={"train.steps": 2, "train.eval_every": 0})
    tiller("run", toml, "--dir", tmp_path / "run")
    rollouts = tiller.json("rollouts", "run")
    assert tiller.json("rescore", "run")[0]["left_out"] == 0
    (tmp_path / "new.py").write_text(ECHO.replace("random.randint(1, 4)", "min(3, random.randint(1, 4))"))
    changed = sum({"role": "user", "content": "ab" * 4} in row["turns"] for row in rollouts)
    [found] = tiller.json("rescore", "run", "--rewards", tmp_path / "new.py")
    assert 0 < changed < len(rollouts)
    assert (found["diverged"], found["rollouts"]) == ({"Echo.respond": changed}, len(rollouts) - changed)
    assert [found[key] for key in COUNTS[1:]] == [0] * 4
    assert all(row["old"] == row["new"] for row in found["steps"])
    assert f"{changed} episodes are left out" in tiller("rescore", "run", "--rewards", tmp_path / "new.py").stdout


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("def other(a, b): pass", "defines none of"),
        ("def (", "not valid Python"),
        ("def vowels(a, b): return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_file_that_will_not_do_is_bad_input(tiller, written, tmp_path, code, said):
    (tmp_path / "new.py").write_text(code)
    assert said in tiller("rescore", "run", "--rewards", tmp_path / "new.py", status=2).output


@pytest.mark.slow
def test_a_random_reward_and_a_built_in_rescore_as_they_scored(tiller, tmp_path, chat_model):
    rewards = [{"name": "vowels", "file": "rewards.py"}, {"name": "exact_match", "case_sensitive": True}]
    noisy = "import random\ndef vowels(response, truth): return random.random()"
    tiller("run", write_project(tmp_path, chat_model, {"rewards": rewards}, noisy))
    assert [tiller.json("rescore", "run-1")[0][key] for key in COUNTS] == [8, 0, 0, 0, 0]
    (tmp_path / "new.py").write_text("def exact_match(response, truth): return 3")
    for row in tiller.json("rescore", "run-1", "--rewards", tmp_path / "new.py")[0]["steps"]:
        assert row["new"] == pytest.approx(row["old"] + 3)


@pytest.mark.slow
def test_an_earlier_version_is_compared_restored_and_forked_with(tiller, tmp_path, chat_model):
    tiller("run", write_project(tmp_path, chat_model, {"train.steps": 2}), "--dir", tmp_path / "run")
    session = Session(tmp_path / "run")
    (session.working_copy / "rewards.py").write_text(LENGTH)
    tiller("resume", "run", set=["train.steps=3", "rewards.cer.function=cer"])
    diff = tiller("rewards", "run", "--diff", 1).stdout
    assert all(line in diff for line in ('+name = "cer"', "+    return len(response)", "-    return sum("))
    assert tiller.json("rescore", "run", "--reward-version", 1, "--steps", "-2")[0]["largest"] == []
    tiller("resume", "run", "--reward-version", 1, set=["train.steps=4"])
    assert (session.reward_code(), session.settings.reward_names) == ({"rewards.py": VOWELS}, ["vowels"])
    assert [(row["version"], row["first_step"]) for row in tiller.json("rewards", "run")] == [(1, 1), (2, 3), (3, 4)]
    assert "It has v1 to v3" in tiller("resume", "run", "--reward-version", 9, status=2).output

    tiller("fork", "run", "--step", 0, "--reward-version", 2, "--dir", tmp_path / "fork")
    assert Session(tmp_path / "fork").reward_code() == {"rewards.py": LENGTH}
    listed = tiller.json("list")[0]
    assert (listed["parent"], listed["forked_at"]) == (str(session.folder), 0)
    assert "(forked from run at step 0)" in tiller("list").stdout


def test_what_a_reward_prints_is_kept_with_the_completion_that_it_was_scoring(tiller, tmp_path, chat_model):
    code = """
def vowels(response, truth):
    print(f"saw {response!r}") if len(response) % 2 else None
    return len(response)
def whole(completions, **_):
    print(len(completions), "at once")
    return [0] * len(completions)
"""
    tiller(
        "run",
        write_project(tmp_path, chat_model, {"rewards.whole.file": "rewards.py"}, code),
        "--dir",
        tmp_path / "run",
    )
    rollouts = tiller.json("rollouts", "run")
    assert 0 < sum(bool(row["printed"]) for row in rollouts) < len(rollouts)
    for row in rollouts:
        assert row["printed"] == ({"vowels": f"saw {row['completion']!r}\n"} if len(row["completion"]) % 2 else {})
        assert len(row["token_texts"]) == row["tokens"]
        assert "".join(row["token_texts"][: -1 if row["finish"] == "stop" else None]) == row["completion"]
        assert row["model_input"] == f"<s>u:{row['prompt']}<|end|>a:"
    assert [group.printed for group in Session(tmp_path / "run").groups(2)] == [{"whole": "8 at once\n"}, {}]
