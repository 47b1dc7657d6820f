import shlex
from dataclasses import replace

import pytest

import tiller as api
from engine.core.control import Control
from engine.core.errors import InputError
from engine.settings.loading import load_settings
from sessions.new.ranking import Ranking
from sessions.new.tasks import matching, search_tasks
from tests.builders.library import stand_in_tasks
from tests.builders.text import group_of

# How many of a group's 8 completions pass, by task and level.
SKILL = {"climb": [8, 8, 3], "half": [4], "rare": [0], "coin": [4], "easy": [8], "hard": [0], "harder": [0]}
SKILL["long"] = [None]  # Its rows do not fit the model.


@pytest.fixture
def scripted(monkeypatch):
    """A model with that `SKILL`. It is interrupted once it has `most` groups."""

    class Scripted:
        loads, groups, most = 0, 0, 1000

        def __init__(self, settings, control):
            self.settings = settings
            Scripted.loads += 1

        def sample(self, dataset, rows, limit):
            if Scripted.groups >= Scripted.most:
                raise KeyboardInterrupt
            Scripted.groups += len(rows)
            rows = [index for index in rows if dataset.train.examples[index].columns["task"] != "long"]
            return [self.answer(dataset.train.examples[index], index) for index in rows]

        def answer(self, row, index):
            name = row.columns["task"]
            passes = index % 4 == 0 if name == "rare" else SKILL[name][row.columns["level"]]
            group = group_of(["x"] * 8, row.answer, row.prompt)
            scores = [float(number < passes) for number in range(8)]
            scored = zip(group.rollouts, scores, strict=True)
            return replace(group, rollouts=[replace(each, reward=s, rewards={"task": s}) for each, s in scored])

        def close(self):
            pass

    stand_in_tasks(monkeypatch, {name: len(levels) for name, levels in SKILL.items()})
    monkeypatch.setattr("engine.checking.trial.Trial", Scripted)
    return Scripted


def test_samples_go_to_the_tasks_that_may_be_best_and_guessing_is_told_apart(scripted, chat_model):
    ranked = api.tasks(model=chat_model)
    assert [(each["name"], each["level"], each["verdict"], each["groups"]) for each in ranked] == [
        ("climb", 2, "learnable", 32),
        ("half", 0, "learnable", 32),
        ("rare", 0, "learnable", 32),
        ("coin", 0, "guessing", 2),
        ("hard", 0, "tied", 2),
        ("harder", 0, "tied", 2),
        ("easy", 0, "solved", 2),
        ("long", 0, "unsampled", 0),
    ]
    assert scripted.loads == 1
    assert "--set 'data.levels=[2]'" in ranked[0]["next"]
    rare, coin, hard = ranked[2:5]
    assert rare["untied"]["low"] < rare["untied"]["value"] == 0.25 < rare["untied"]["high"] < hard["untied"]["high"]
    assert (rare["chance"], coin["chance"]) == (0, pytest.approx(15 / 31))


def test_an_interrupt_keeps_what_was_measured(scripted, chat_model, tiller):
    scripted.most = 2
    first, second = tiller("tasks", "half", "harder", "--for", chat_model, status=1).stdout.split("Not sampled")
    assert "half  0      2       1.00 [0.34, 1.00]" in first
    assert "harder" in second
    assert second.endswith("tiller run half.toml\n")


@pytest.mark.parametrize(("name", "files"), [("half", ["half.toml"]), ("hard", ["hard-sft.toml", "hard.toml"])])
def test_it_ends_with_commands_that_train_as_it_sampled(scripted, chat_model, tiller, tmp_path, name, files):
    said = tiller("tasks", name, "--for", chat_model, "--set", "data.shots=0").stdout
    assert ("Level 0, 16 groups: hard" in said) == (name == "hard")
    new, run = map(shlex.split, said.splitlines()[-1].split(" && "))
    tiller(*new[1:])
    assert run == ["tiller", "run", *files]
    settings = load_settings(tmp_path / files[-1], {"model.adapter": None})
    assert (settings.data.source, settings.data.shots) == (f"reasoning-gym:{name}", 0)
    assert (settings.reward_names, settings.method.max_completion_length) == (["task"], 512)


def test_levels_can_be_chosen_and_a_method_without_groups_is_refused(scripted, chat_model):
    [only] = api.tasks(model=chat_model, changes={"data.levels": [1]})
    assert (only["name"], only["level"], only["verdict"], only["next"]) == ("climb", 1, "solved", None)
    with pytest.raises(InputError, match="sft samples no groups"):
        Ranking(search_tasks("half", Control()), str(chat_model), {"method.name": "sft"}, Control())


def test_words_search_and_names_choose(scripted, tiller):
    def names(search):
        return [each["name"] for each in api.tasks(search)]

    assert names("HAR") == ["hard", "harder"]
    assert names("hard") == ["hard"]
    assert names(["reasoning-gym:rare", "coin"]) == ["rare", "coin"]
    assert names("logic about rar") == ["rare"]
    assert [each.name for each in matching(search_tasks("", Control()), "ha")] == ["half", "hard", "harder"]
    assert tiller.json("tasks") == api.tasks()
    assert "climb 0 at level 0?  → a0" in tiller("tasks").stdout
    assert all(text in tiller("tasks", "climb").stdout for text in ("2  size = 2", 'source = "reasoning-gym:climb"'))
    assert "The nearest name is 'climb'" in tiller("tasks", "clmb", status=2).stderr


def test_a_mixture_is_written_with_examples_and_other_data_is_not_mixed_in(scripted, chat_model, tiller, tmp_path):
    tiller("new", "reasoning-gym:climb", "reasoning-gym:coin", "--model", chat_model)
    data = load_settings(tmp_path / "run.toml").data
    assert (list(data.parts()), data.shots, data.holdout) == (["climb", "coin"], 3, None)
    assert "Only tasks" in tiller("new", "reasoning-gym:coin", "rows.csv", "--model", chat_model, status=2).stderr


@pytest.mark.slow
def test_a_real_task_is_sampled_from_a_model(chat_model, tiller):
    [ranked] = tiller.json("tasks", "chain_sum", "--for", chat_model, "--set", "method.max_completion_length=2")
    assert ranked["groups"] >= 16
    assert ranked["pass_at_1"]["value"] < 0.1 < ranked["cut_fraction"]
