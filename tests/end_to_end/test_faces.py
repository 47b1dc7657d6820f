"""The command line, the Python API and the app give the same results and the same warnings."""

import json

import pytest

import tiller as api
from sessions.store.session import Session
from tests.builders.text import write_project
from tests.tui.driving import using

WARNING = "warning: it was trained on a base quantised as it loaded"


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    changes = {"model.quantize": 4, "train.steps": 2, "train.eval_every": 0}
    return train_once(lambda folder: write_project(folder, chat_model, changes))


@pytest.fixture
def run(trained):
    return trained()


async def test_eval(tiller, run):
    [printed] = tiller.json("eval", run)
    assert api.open(run).evaluate() == printed
    assert tiller.json("eval", run, "--kept") == []
    async with using(Session(run)) as user:
        await user.press("ctrl+p", *"evaluate")
        await user.sees("held-out rows, now")
        await user.press("enter")
        await user.sees("step 2  held-out reward")
    assert list(Session(run).evaluations.rows()) == [printed]


def test_a_test_beside_the_start_and_its_notice_of_changed_data(tiller, run, capsys):
    [printed] = tiller.json("eval", run, "--samples", 2, "--set", "method.max_completion_length=3")
    returned = api.open(run).evaluate(samples=2, changes={"method.max_completion_length": 3})
    assert returned | {"time": ""} == printed | {"time": ""}
    assert returned["length"] <= 3

    rows = run.parent / "project" / "rows.jsonl"
    rows.write_text(rows.read_text() + json.dumps({"prompt": "new?", "answer": "a", "bucket": "x"}))
    capsys.readouterr()
    api.open(run).evaluate()
    assert "has changed since the run began" in capsys.readouterr().err
    assert "has changed since the run began" in tiller("eval", run).stderr


@pytest.mark.slow
async def test_export(tiller, run, tmp_path, capsys):
    folders = typed, called, pressed = [tmp_path / name for name in ("typed", "called", "pressed")]
    command = tiller("export", run, "--to", typed, "--json")
    returned = api.open(run).export(called)
    assert returned | {"folder": str(typed)} == json.loads(command.stdout)
    [warning] = (f"warning: {each}" for each in returned["warnings"])
    assert warning.startswith(WARNING)
    assert warning in command.stderr
    assert warning in capsys.readouterr().err
    async with using(Session(run), size=(200, 30)) as user:
        await user.press("ctrl+p", *"export")
        await user.sees("Write the adapter")
        await user.press("enter")
        await user.sees("Export to")
        user.app.screen.query_one("Input").value = str(pressed)
        await user.press("enter")
        await user.sees("Exported to", WARNING)
    first, *others = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders)
    assert others == [first, first]


def test_rows_rollouts_and_explanations(tiller, run, tmp_path):
    opened = api.open(run)
    [printed] = tiller.json("export", run, "--as", "pairs", "--steps", "2-", "--to", tmp_path / "typed.jsonl")
    assert opened.export(tmp_path / "called.jsonl", "pairs", steps="2-")["rows"] == printed["rows"]
    assert (tmp_path / "called.jsonl").read_text() == (tmp_path / "typed.jsonl").read_text()
    assert opened.rollouts(2, where="adv:>0") == tiller.json("rollouts", run, "--step", 2, "--where", "adv:>0") != []
    assert [opened.explain("a")] == tiller.json("explain", run, "--search", "a")
    assert [opened.explain()] == tiller.json("explain", run)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.rollouts(held_out=True), ["rollouts", "--held-out"]),
        (lambda run: run.rollouts(3), ["rollouts", "--step", 3]),
        (lambda run: run.explain("a in:held-out"), ["explain", "--search", "a in:held-out"]),
        (lambda run: run.export("out", dtype="float16"), ["export", "--to", "out", "--dtype", "float16"]),
    ],
)
def test_refusals(tiller, run, call, words):
    with pytest.raises(api.InputError) as refusal:
        call(api.open(run))
    assert tiller(words[0], run, *words[1:], status=2).stderr == f"error: {refusal.value}\n"


def test_resume_tells_of_the_edit_and_of_a_changed_reward_file(run, capsys):
    (run.parent / "project" / "rewards.py").write_text("def vowels(a, b): return 1")
    api.open(run).resume({"train.steps": 3, "rewards.vowels.weight": 2}, progress=False)
    said = capsys.readouterr().err
    assert "Rewards v2. From step 3" in said
    assert "resume with --reload-rewards" in said
