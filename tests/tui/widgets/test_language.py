import ast
import re
from functools import cache
from pathlib import Path

import pytest

import tui
from engine.core.events import STEP_PHASES
from engine.data.column_names import USUAL_NAMES
from engine.general.prompts import check_items
from engine.library.catalogue import offers
from engine.methods.base import RowKind
from engine.methods.catalogue import METHODS
from engine.settings.keys import FIELDS, method_fields
from presets import all_presets
from sessions.compare import comparison, differences
from sessions.compare.comparison import HELD_OUT, TRAINING, USAGE
from sessions.diagnoses import explaining, phrases
from sessions.diagnoses import findings as diagnoses
from sessions.editing import pins
from sessions.formatting import transcripts
from sessions.report import sections
from sessions.results import checking, learnability
from sessions.rollouts import held_out, rescoring
from sessions.running.stopwatch import PHASES
from sessions.store.session import RunState
from tests.builders.text import bare_settings
from tests.tui.driving import screen_text, using
from tui import history as series
from tui import status_lines
from tui.control.pane import LOSS_TERMS
from tui.curves import plot
from tui.form import rows
from tui.form.draft import NAME_FIELD, Draft
from tui.form.screen import Form
from tui.library import table
from tui.repair import exporting
from tui.rollouts import contents, diff, inspector
from tui.rollouts.contents import OBSERVATIONS
from tui.rollouts.pane import LAYOUTS
from tui.shell import help as help_screen
from tui.shell.open_runs import BUSY
from tui.widgets.language import chinese, language_of_locale, say, use_language

# Where each of these functions takes text for the screen.
TEXT_ARGUMENTS = {"say": 0, "Message": 0, "arrows": 1, "Binding": 2}


@cache
def source_nodes():
    packages = [Path(tui.__file__).parents[1] / name for name in ("engine", "presets", "sessions", "tui")]
    files = [file for package in packages for file in package.rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    return [node for node in nodes if isinstance(node, ast.Call | ast.Constant)]


def written_in_the_code():
    for call in source_nodes():
        if (place := TEXT_ARGUMENTS.get(getattr(getattr(call, "func", None), "id", ""))) is not None:
            for each in call.args[place : place + 1]:
                choices = [each.body, each.orelse] if isinstance(each, ast.IfExp) else [each]
                yield from (choice.value for choice in choices if isinstance(choice, ast.Constant))


def all_english():
    fields = [*FIELDS.values(), *(field for name in METHODS for field in method_fields(name).values())]
    tables = [series.TITLES, plot.WHY_EMPTY, rows.CHANGES, diff.MEANINGS, inspector.ENDINGS, status_lines._HINTS]
    tables += [status_lines._ACTIVITIES]
    tables += [sections.KINDS, sections.PROBLEMS, sections.GAINS, sections.DIVISIONS, sections.WIDE_PASSES]
    tables += [sections.DOUBTS, sections.FLAWS]
    return [
        *written_in_the_code(),
        *(field.description for field in fields),
        *(text for table in [*tables, *help_screen._SECTIONS.values()] for text in table.values()),
        *(text for command in help_screen.COMMANDS.values() for text in command),
        *help_screen._SECTIONS,
        *Draft(bare_settings()).sections(),
        *(*RunState, *STEP_PHASES, *PHASES.values(), *contents.STANDINGS),
        *(layout.title for layout in LAYOUTS.values()),
        *(f"[{mark}]" for mark in transcripts.ENDING_MARKS.values()),
        *(transcripts.LEFT_OUT, "turns", "calls", "errors"),
        *LOSS_TERMS.values(),
        *(sections.CHOSEN, *{item.kind for item in check_items()}),
        *(sentence for sentences in diagnoses.SENTENCES.values() for sentence in sentences),
        *(sentence for sentences in diagnoses.SENTENCES_BY_CAUSE.values() for sentence in sentences),
        *(*explaining.SENTENCES.values(), *explaining.PAYMENT_HEADINGS, *explaining.PHRASE_HEADINGS),
        *(*phrases.SHAPES.values(), *held_out.CHANGES, *comparison.CAVEATS.values(), *pins.SENTENCES),
        *(comparison.EDITED, *differences.SENTENCES.values()),
        *(
            rescoring.BROKEN_PIN,
            rescoring.STORED_TURNS,
            NAME_FIELD.description,
            *table.COLUMNS,
            *table.FIGURES.values(),
        ),
        *exporting.KINDS.values(),
        *("algebra", "algorithmic", "arc", "arithmetic", "code", "cognition", "games", "geometry", "graphs"),
        *(offer.description for offer in offers().values()),
        *("induction", "logic", "probability"),
        *(text for texts in OBSERVATIONS.values() for text in texts),
        *(*RowKind, *USUAL_NAMES, *status_lines._AT_HOME.values(), "session", "scored by", "pass@1 counts"),
        *(text for each in all_presets() for text in (*each.description.split("\n\n"), each.purpose)),
        *(each.download for each in all_presets() if not each.download[0].isdigit()),
        *(
            "used",
            "score",
            "prob",
            "succ",
            "judge",
            "ref model",
            "reward model",
            "teacher model",
            "two binary decisions",
        ),
        *("evaluation", " over {episodes} episodes", "Your own", "Drawn as steps finish.", BUSY, series.NO_PASS_AT_1),
        *(form.heading for form in Form.__subclasses__()),
        *("should be a valid integer", "should be a valid number", "should be a finite number"),
        *("why", "model", "data", "steps", "rewards", "folder"),
        *(
            *rescoring.SENTENCES,
            rescoring.UNSCORED,
            rescoring.DIVERGED,
            *checking.SENTENCES.values(),
            *checking.HEADINGS,
            *learnability.SENTENCES.values(),
            learnability.HEADING,
        ),
        *("printed", "printed for the whole step", "fork of", "step", "weights", "optimiser", "activations", "logits"),
        *(TRAINING, HELD_OUT, USAGE, "seeds", "steps done", "sweep", "reward code"),
    ]


def test_everything_has_a_translation_with_the_same_blanks():
    known = chinese()
    assert [text for text in all_english() if text not in known] == []
    for english, translated in known.items():
        assert set(re.findall(r"\{\w+\S*?\}", english)) == set(re.findall(r"\{\w+\S*?\}", translated)), english


def test_every_translation_is_of_something_that_is_said():
    known = {node.value for node in source_nodes() if isinstance(node, ast.Constant)}.union(all_english())
    assert [english for english in chinese() if english not in known] == []


@pytest.mark.parametrize(
    ("key", "typed", "told"),
    [
        ("train.steps", "x", "train.steps：应为整数，而不是 'x'。"),
        ("train.learning_rate", "-1", "train.learning_rate：应不小于 0，而不是 -1。"),
        ("train.learning_rate", "{a}", "train.learning_rate：应为数字，而不是 '{a}'。"),
        ("model.name", "", "model.name：此项必填。"),
    ],
)
def test_a_problem_with_a_setting_is_translated_by_its_key(key, typed, told):
    draft = Draft(bare_settings())
    draft.type(key, typed)
    problem = draft.problems()[key]
    assert say(problem) == problem
    use_language("zh")
    assert say(problem) == told


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LANG": "zh_CN.UTF-8"}, "zh"),
        ({"LANG": "en_GB.UTF-8", "LC_MESSAGES": "zh_TW"}, "zh"),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": "C"}, "en"),
        ({}, "en"),
    ],
)
def test_the_locale_chooses(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert language_of_locale() == expected


@pytest.mark.parametrize(
    "arguments", [["--lang", "zh"], ["--lang", "zh", "run", "dpo"], ["run", "dpo", "--lang", "zh"]]
)
def test_the_flag_chooses(tiller, monkeypatch, arguments):
    chosen = []
    monkeypatch.setattr("tiller.commands.training.has_terminal", lambda: True)
    monkeypatch.setattr("tui.launch.launch", lambda *given: chosen.append(given[-1]))
    tiller(*arguments)
    assert chosen == ["zh"]
    tiller("--lang", "fr", status=2)


@pytest.mark.slow
async def test_a_key_changes_every_pane_and_keeps_what_was_typed(session, tiller):
    tiller("resume", session.folder, set=["train.steps=1"])  # Its buckets are then known.
    async with using(session, size=(124, 38)) as user:
        await user.sees("Rollouts", "Buckets", "Curves", "quit")
        await user.press("ctrl+t")
        await user.sees("采样", "分桶", "曲线", "退出")
        await user.press("s", *"7e-4")
        await user.sees("学习率", "优化器的峰值学习率", "需分叉")
        await user.press("ctrl+t")
        await user.sees("Learning rate", "7e-4", "save preset")
        assert not re.search("[\u4e00-\u9fff]", screen_text(user.app))
