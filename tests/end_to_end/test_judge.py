import pytest

from sessions.store.session import Session
from tests.builders.episodes import write_episodes
from tests.builders.judges import KEY, failing, judge_changes, liking_vowels, saying
from tests.builders.text import write_project
from tests.builders.vision import write_vision_project

pytestmark = pytest.mark.slow
PRINTING = "import os\ndef vowels(response):\n    print(os.environ['JUDGE_KEY'])\n    return 0\n"


def test_a_session_pays_for_no_verdict_twice_and_holds_no_key(tiller, tmp_path, chat_model, endpoint, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    changes = judge_changes(url=endpoint.url, api_key_env="JUDGE_KEY", retries=1, concurrency=1)
    toml, run, said = write_project(tmp_path / "project", chat_model, changes, PRINTING), tmp_path / "run", []
    endpoint.answers_first(lambda _: saying(f"Reason: I got {KEY}.\nVerdict: yes"))
    answer = endpoint.answer
    endpoint.answer = lambda body: failing(503, f"down for {KEY}") if len(endpoint.bodies) > 20 else answer(body)
    said.append(tiller("run", toml, "--dir", run, status=1).output)
    status = Session(run).status()
    assert status.state == "paused"
    assert "status 503, in 2 tries: down for $JUDGE_KEY" in status.reason

    del endpoint.bodies[20:]
    endpoint.answer = liking_vowels
    said.append(tiller("resume", run).output)
    asked = [body["messages"][0]["content"] for body in endpoint.bodies]
    assert len(set(asked)) == len(asked) > 20
    assert "good" in Session(run).metrics.last()["judge_length_correlations"]
    assert Session(run).groups(4)[0].rollouts[0].printed["good"].endswith(" vowel")

    tiller("fork", run, "--step", 2, "--dir", fork := tmp_path / "fork")
    tiller("resume", fork)
    assert tiller.history(fork) == tiller.history(run)
    tiller("rescore", run, set=["rewards.good.weight=3"])
    assert len(endpoint.bodies) == len(asked)

    for _ in range(2):
        tiller("rescore", fork, set=["rewards.good.rubric=is it bad?"])
    previewed = len(endpoint.bodies)
    assert len(asked) < previewed <= len(asked) + 32
    tiller("fork", fork, "--dir", edited := tmp_path / "edited", set=["rewards.good.rubric=is it bad?"])
    assert "would be asked" in tiller("compare", run, edited).output
    assert len(endpoint.bodies) == previewed

    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in each for each in [*stored, *map(str.encode, said)])


def test_a_local_judge_is_checked_trains_and_resumes_exactly(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path / "project", chat_model, judge_changes(model=str(chat_model)) | {"train.steps": 3})
    [report] = tiller.json("check", toml)
    assert report["memory"]["parts"]["judge"] == report["memory"]["parts"]["weights"]
    tiller("run", toml, "--dir", run := tmp_path / "run")
    assert all(0 < row["rewards"]["good"] < 1 for row in tiller.json("metrics", run))
    tiller("fork", run, "--step", 2, "--dir", fork := tmp_path / "fork")
    Session(fork).verdicts_path.unlink()
    tiller("resume", fork)
    assert tiller.history(fork) == tiller.history(run)


def test_a_judge_reads_whole_episodes(tiller, tmp_path, chat_model, endpoint):
    toml = write_episodes(tmp_path / "project", chat_model, changes=judge_changes(url=endpoint.url))
    tiller("run", toml, "--dir", run := tmp_path / "run", set=["train.steps=1"])
    longest = max(
        (each for group in Session(run).groups(1) for each in group.rollouts), key=lambda each: len(each.turns)
    )
    assert len(longest.turns) > 1
    assert longest.rewards["good"] in (0, 1)
    whole = "".join(f"<{turn['role']}>\n{turn['content']}\n</{turn['role']}>\n" for turn in longest.turns)
    assert any(whole.replace(" ", "") in body["messages"][0]["content"].replace(" ", "") for body in endpoint.bodies)


@pytest.mark.parametrize("every", [0, 2])
def test_a_judge_that_gives_no_verdict_fails_a_run_and_a_test(tiller, tmp_path, chat_model, endpoint, every):
    changes = judge_changes(url=endpoint.url) | {"train.steps": 2, "train.eval_every": every}
    toml, run = write_project(tmp_path / "project", chat_model, changes), tmp_path / "run"
    endpoint.answer = lambda _: saying("Hard to say.")
    assert "gave no verdict" in tiller("run", toml, "--dir", run, status=1).output
    assert "gave no verdict" in tiller("eval", run, status=1).output
    endpoint.answer = liking_vowels
    tiller("resume", run)
    assert Session(run).metrics.last()["rewards"]["good"] is not None


def test_an_endpoint_sees_images_and_a_local_judge_refuses_them(tiller, tmp_path, vision_model, endpoint):
    endpoint.answer = lambda _: saying("Verdict: yes")
    changes = judge_changes(url=endpoint.url) | {"train.steps": 1, "data.system": "read it."}
    toml, run = write_vision_project(tmp_path / "project", vision_model, changes), tmp_path / "run"
    tiller("check", toml)
    tiller("run", toml, "--dir", run)
    tiller("rescore", run, set=["rewards.good.rubric=is it bad?"])
    for parts in (body["messages"][0]["content"] for body in endpoint.bodies):
        assert [part["type"] for part in parts] == ["text", "image_url", "text"]
        assert parts[2]["text"].startswith("<system>\nread it.\n</system>")
    assert "is it bad?" in parts[0]["text"]
    assert "reads only text" in tiller("run", toml, set=["rewards.good.url="], status=2).output
