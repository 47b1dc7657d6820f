import re
from html.parser import HTMLParser

import pytest

import tiller as api
from engine.general.check import summary
from sessions.report import measuring
from sessions.store.session import Session
from tests.builders.general import write_literate_model
from tests.builders.text import write_project, write_rows
from tests.tui.driving import using

HAS_A_VOWEL = "def vowels(response, truth):\n    return float(any(letter in response for letter in 'aeiou' + truth))\n"
HOSTILE = "<script>alert(1)</script><img src=x> {{ 7 }} [/b]"
QUICK = {"curriculum": None, "train.learning_rate": 3e-2, "train.steps": 2, "train.checkpoint_every": 1}


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    changes = QUICK | {"train.eval_samples": 8, "train.eval_every": 1, "data.system": HOSTILE}
    return train_once(lambda folder: write_project(folder, chat_model, changes, HAS_A_VOWEL))


@pytest.fixture
def run(trained):
    return trained()


@pytest.fixture
def loads(monkeypatch):
    """The settings of each model that a report loads to evaluate."""
    loaded, build = [], measuring.build_trainer
    monkeypatch.setattr(measuring, "build_trainer", lambda *given: loaded.append(given[0]) or build(*given))
    return loaded


def figures(report):
    return [stage["pass_at_k"] for stage in report["gain"]["stages"]]


def test_stored_evaluations_are_reused_only_for_the_same_measurement(tiller, run, loads):
    [stored] = tiller.json("report", run)
    assert not loads
    assert api.open(run).report() | {"time": ""} == stored | {"time": ""}
    assert stored["gain"]["stages"][-1]["figure"] == api.open(run).evaluations()[-1]["overall_pass_at_1"]

    (run / "held_out.jsonl").write_text("")
    assert figures(api.open(run).report()) == figures(api.open(run).report()) == figures(stored)
    assert len(loads) == 1
    assert list(figures(api.open(run).report(samples=2, limit=3))[0]) == ["1", "2"]
    assert len(loads) == 2


def test_a_checkpoint_that_was_chosen_on_these_rows_is_said_to_be(tiller, run, monkeypatch):
    unchecked = {"problem": "It is not needed.", "worse": None, "own": []}
    monkeypatch.setattr("sessions.report.building.check_general", lambda *_: unchecked)
    monkeypatch.setattr("sessions.report.building.best_step", lambda _: 1)
    assert "chosen as the best of 3 evaluations" in tiller("report", run, "--step", 1).stdout
    assert api.open(run).report()["gain"]["chosen_among"] is None


def test_the_page_keeps_text_as_text_and_holds_no_path_or_secret(tiller, run, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", secret := "a1b2c3d4e5f6g7h8i9")
    right = {"text": "Paris", "accuracy": True, "empty": False, "cut": False, "repeating": False}
    empty = right | {"text": "", "accuracy": False, "empty": True}
    rows = [{"prompt": f"{HOSTILE} {secret} {run}/x", "kind": "facts", "before": right, "after": empty}] * 9
    general = {"problem": None, "kl": 1.0, "own": [], **summary(rows)}
    monkeypatch.setattr("sessions.report.building.check_general", lambda *_: general)
    printed = tiller("report", run, "--to", page := tmp_path / "report.html").stdout
    assert "worse on general prompts, in accuracy (1.00 → 0.00), facts (1.00 → 0.00), empty replies" in printed
    text, tags, words = page.read_text(), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), words.append
    parser.feed(text)
    assert {"svg", "table", "pre"} <= set(tags)
    assert not {"script", "img"} & set(tags)
    assert f"{HOSTILE} $GRADER_API_KEY …/x" in words
    assert f"tiller run {run.name}" in words
    assert not re.search(f"https?:|{re.escape(str(tmp_path.parent))}", text)


def test_bad_input_is_refused_before_any_work(tiller, run, tmp_path, loads):
    (taken := tmp_path / "taken.html").write_text("mine")
    for arguments, said in [
        (["--to", taken], "already exists"),
        (["--to", tmp_path / "report.pdf"], "must end in .html"),
        (["--to", taken / "report.html"], "cannot be created"),
        (["--step", 0], "learned nothing"),
        (["--prompts", tmp_path / "absent.txt"], "absent.txt"),
        (["--data", tmp_path / "absent.jsonl", "--to", tmp_path / "new.html"], "absent.jsonl"),
    ]:
        assert said in tiller("report", run, "--samples", 2, *arguments, status=2).stderr
    assert (loads, taken.read_text(), list(tmp_path.glob("*new*"))) == ([], "mine", [])


@pytest.mark.slow
def test_a_chain_and_a_fork_are_followed_back_to_the_base(tiller, run, tmp_path, chat_model):
    first = figures(api.open(run).report(samples=2))
    changes = QUICK | {"model.adapter": str(run), "data.system": HOSTILE, "train.eval_every": 0}
    second = api.train(write_project(tmp_path, chat_model, changes, HAS_A_VOWEL), name="second", progress=False)
    report = second.fork(1, {"train.learning_rate": 0}, name="still").resume(progress=False).report(samples=2)
    stages = report["gain"]["stages"]
    names = [(chat_model.name, None), ("run", 2), ("second", 1), ("still", 2)]
    assert [(stage["name"], stage["step"]) for stage in stages] == names
    assert figures(report)[:2] == first
    assert stages[-1]["change_from_previous"]["value"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("method", "figure"), [("grpo", "pass@1"), ("sft", "loss"), ("dpo", "accuracy")])
def test_a_learning_rate_of_0_shows_no_change(tmp_path, monkeypatch, method, figure):
    monkeypatch.setattr("engine.general.check._REPLY_TOKENS", 2)
    monkeypatch.setattr("engine.general.check._OWN_REPLY_TOKENS", 2)
    (prompts := tmp_path / "mine.txt").write_text("say ab")
    changes = (
        QUICK | {"train.learning_rate": 0, "method": {"name": method}} | ({"rewards": []} if figure != "pass@1" else {})
    )
    changes |= {"method.max_completion_length": 4} if figure == "pass@1" else {}
    toml = write_project(tmp_path, write_literate_model(tmp_path / "model"), changes, HAS_A_VOWEL)
    responses = {"chosen": "yes", "rejected": "no"} if method == "dpo" else {"answer": "yes"}
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {n}?"} | responses for n in range(10)])
    report = api.train(toml, progress=False).report(prompts=prompts, to=tmp_path / "report.html")
    gain = report["gain"]
    assert (gain["figure"], gain["verdict"], gain["change"]["value"], gain["rows_needed"]) == (
        figure,
        "not shown",
        0,
        None,
    )
    assert (report["division"]["verdict"], report["general"]["worse"], report["reward"]["doubts"]) == (None, False, [])
    assert [each["prompt"] for each in report["general"]["own"]] == ["say ab"]


@pytest.mark.slow
def test_a_hacked_reward_is_not_trusted(tiller):
    changes = {"train.steps": 12, "train.learning_rate": 2e-3, "train.batch_size": 16}
    changes |= {"data.limit": 600, "data.eval_limit": 100}
    report = api.train("reward-hacking", changes=changes, progress=False).report(samples=2)
    assert (report["gain"]["verdict"], report["reward"]["trusted"]) == ("worse", False)
    assert [each["temperature"] for each in report["gain"]["sampling"]] == [0, 1]
    assert report["reward"]["phrases"][0]["paid_by"] == "closeness"


@pytest.mark.slow
def test_tasks_that_an_environment_makes_up_are_rows_of_their_own_and_were_not_trained_on():
    changes = {"train.steps": 1, "train.batch_size": 2, "train.eval_every": 0}
    gain = api.train("guess", changes=changes, progress=False).report(samples=1, limit=8)["gain"]
    assert (gain["figure"], gain["rows"], gain["trained_rows"]) == ("pass@1", 8, 0)


@pytest.mark.slow
async def test_the_app_shows_the_report_and_saves_its_page(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = api.open(run).report()["gain"]["answer"]
    async with using(Session(run), size=(140, 24)) as user:
        await user.sees("? help")
        await user.press("E")
        await user.sees(answer, "Can the reward be trusted?")
        await user.press("s", "enter")
        await user.sees("Exported to")
    assert answer in (tmp_path / "run-report.html").read_text()
