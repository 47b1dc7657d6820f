"""The form that a preset opens, and that `s` opens on a run."""

import json
import tomllib
from pathlib import Path

import pytest
from rich.cells import cell_len

from engine.methods.catalogue import METHODS
from engine.settings.keys import method_fields
from engine.settings.loading import load_settings
from presets import all_presets, find_toml
from sessions.editing.own_presets import own_preset_path
from sessions.editing.starting import SFT_FIRST
from sessions.new.models import suggested_models
from sessions.store.home import find_session
from tests.builders.responses import PAIRS, write_teacher
from tests.builders.text import write_rows
from tests.tui.driving import User, keys_to_open, pressing, screen_text, using
from tui.app import TillerApp
from tui.form.draft import Draft
from tui.form.rows import View, lines_of
from tui.widgets.language import LANGUAGES, use_language


def draft_of(preset, typed=None):
    draft = Draft(load_settings(find_toml(preset)))
    for key, text in (typed or {}).items():
        draft.type(key, text)
    return draft


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """It holds one model, and nothing is fetched into it."""
    snapshot = tmp_path / "hub/models--me--my--model/snapshots/0"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps({"model_type": "phi3"}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("preset", [each.name for each in all_presets()])
def test_a_form_gives_its_preset_untouched_and_with_every_value_typed_as_it_is_shown(preset):
    draft = draft_of(preset)
    assert (draft.settings(), draft.problems()) == (draft.start, {})
    retyped = {key: text for key, text in draft.texts().items() if text and not key.endswith("type")}
    assert draft_of(preset, retyped).settings().model_dump() == draft.start.model_dump()


@pytest.mark.parametrize(
    ("method", "beta", "own"),
    [
        ("sft", None, set()),
        ("dpo", 0.1, {"rpo_alpha", "ref_model", "ref_model_type"}),
        ("cpo", 0.1, {"cpo_alpha"}),
        ("simpo", 2, {"simpo_gamma", "cpo_alpha"}),
        ("orpo", 0.1, set()),
        ("kto", 0.1, {"desirable_weight", "undesirable_weight", "ref_model", "ref_model_type"}),
        ("gkd", 0.5, {"lmbda", "teacher_model", "teacher_model_type"}),
        ("ppo", None, {"reward_model", "reward_model_type", "ref_model", "ref_model_type", "vf_coef"}),
    ],
)
def test_a_method_shows_its_fields_and_its_beta(method, beta, own):
    telling = {"rpo_alpha", "cpo_alpha", "simpo_gamma", "desirable_weight", "undesirable_weight", "lmbda", "vf_coef"}
    telling |= {f"{model}_model{end}" for model in ("ref", "teacher", "reward") for end in ("", "_type")}
    texts = draft_of("short-answers", {"method.name": method}).texts()
    assert {name for name in telling if f"method.{name}" in texts} == own
    assert (float(texts["method.beta"]) if "method.beta" in texts else None) == beta
    assert "rewards.brief.weight" in texts


def test_typing_outlasts_a_method_that_has_no_use_for_it():
    draft = draft_of("dpo", {"method.beta": "0.3", "method.rpo_alpha": "0.5", "method.name": "sft"})
    assert draft.settings().method.name == "sft"
    draft.type("method.name", "simpo")
    assert draft.settings().method.beta == 0.3
    draft.type("method.name", "dpo")
    assert draft.settings().method.rpo_alpha == 0.5


@pytest.mark.parametrize("text", ["", "-1", "nan", "[", "{ a = 1 }", "true", "１", "\x1b"])
def test_no_typing_breaks_the_draft(text, hub_cache):
    """Each setting is tried under one of the methods that have it."""
    owners = {key: method for method in METHODS for key in method_fields(method) if key != "method.name"}
    start = draft_of("short-answers").start
    for key, method in owners.items():
        draft = Draft(start)
        draft.type("method.name", method)
        draft.type(key, text)
        assert draft.texts()[key] == text
        assert all(problem.startswith(("method", "rewards")) for problem in draft.problems()), key


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("method", METHODS)
def test_every_line_of_every_method_fits_a_narrow_screen(method, language, hub_cache):
    use_language(language)
    draft = draft_of("short-answers", {"method.name": method})
    lines = lines_of(draft, draft.sections(), draft.texts(), set(), "method.name", None)
    assert {line.drawn(76).cell_len for line in lines} == {76}
    assert {line.key for line in lines} >= set(method_fields(method))


def test_a_type_follows_its_model_until_it_is_typed(hub_cache, tmp_path):
    assert suggested_models()[-1] == "me/my--model"
    draft = draft_of("gkd", {"model.name": "me/my--model"})
    assert [draft.texts()[key] for key in ("model.type", "method.teacher_model_type")] == ["phi3", "llama"]
    draft.type("method.teacher_model", str(write_teacher(tmp_path / "teacher")))
    assert (draft.texts()["method.teacher_model_type"], draft.settings().method.teacher_model_type) == ("qwen3", None)
    draft.type("method.teacher_model_type", "qwen2")
    draft.type("method.teacher_model", "me/my--model")
    assert draft.texts()["method.teacher_model_type"] == draft.settings().method.teacher_model_type == "qwen2"


def test_rewards_are_added_and_removed():
    draft = draft_of("short-answers", {"rewards": "cer", "rewards.brief.weight": "remove"})
    draft.add_reward()
    draft.type("rewards.cer.weight", "2")
    assert [(each.name, each.weight) for each in draft.settings().rewards] == [("correct", 1), ("cer", 2)]


@pytest.mark.slow
async def test_the_form_starts_the_run_that_was_typed(tmp_path, chat_model, hub_cache):
    write_rows(tmp_path / "pairs.jsonl", PAIRS)
    async with using() as user:
        await user.press(*keys_to_open("dpo"))
        await user.press("ctrl+o")
        await user.sees("New run · dpo", "Reference model")
        await user.press("right", "right")
        await user.sees("[simpo]", "2.0")
        assert "Reference model" not in screen_text(user.app)
        await user.fills({"model.name": str(chat_model), "data.source": str(tmp_path / "pairs.jsonl")})
        await user.fills({"data.holdout": "4", "train.steps": "0x"})
        await user.press("pagedown", "enter")
        await user.sees("✗ Steps", "train.steps: should be a valid integer")
        await user.press("2", "enter")
        await user.sees("✓ finished", "✓ chosen", "✗ rejected", "margin", "accuracy")
    settings = find_session("dpo-1").settings
    assert (settings.method.name, settings.method.beta, settings.train.steps) == ("simpo", 2, 2)


@pytest.mark.slow
async def test_models_are_suggested_and_values_remarked_on(hub_cache):
    async with using() as user:
        await user.press(*keys_to_open("dpo"))
        await user.fills({"method.beta": "9"})
        await user.sees("Allowed, but 0 to 5 is usual.")
        await user.fills({"method.ref_model": "my"})
        await user.sees("me/my--model", "ctrl+n takes a suggestion")
        await user.press("ctrl+n", "ctrl+o")
        await user.sees("phi3")
        await user.press("escape", "enter")
        await user.sees("New run · dpo", "me/my--model")


@pytest.mark.slow
async def test_a_saved_preset_is_listed_and_is_replaced_only_when_asked(tiller):
    async with using() as user:
        await user.press(*keys_to_open("short-answers"))
        await user.fills({"method.temperature": ".5"})
        await user.press("ctrl+r", "enter")
        await user.sees("tiller run my-short-answers")
        await user.press("6", "ctrl+r", "enter")
        await user.sees("Enter again replaces it")
        assert tomllib.loads(own_preset_path("my-short-answers").read_text())["method"]["temperature"] == 0.5
        await user.press(*["backspace"] * 20, *"../x", "enter")
        await user.sees("letters")
        await user.press("escape", "escape")
        await user.sees("Presets")
        await user.press("end")
        await user.sees("Your own", "my-short-answers")
    assert "my-short-answers" in [row["name"] for row in tiller.json("presets")]
    assert "def brief" in Path(load_settings(own_preset_path("my-short-answers")).rewards[1].file).read_text()


@pytest.mark.slow
async def test_during_a_run_each_setting_says_whether_it_can_change(session):
    async with using(session) as user:
        await user.sees("○ ready")
        await user.press("s")
        await user.sees("Live settings", "live", "needs a fork")
        await user.fills({"seed": "98765"})
        await user.sees("tiller fork", "--set seed=")
        await user.fills({"lora.rank": "98765"})
        await user.sees("new run only", "start a new run")
        assert "98765" not in screen_text(user.app)


@pytest.mark.slow
async def test_in_chinese_a_problem_is_told_in_chinese_and_the_lines_are_even():
    async with using() as user:
        await user.press("ctrl+t", *keys_to_open("gkd"))
        await user.fills({"method.lmbda": "2"})
        await user.sees("method.lmbda", "应不大于 1")
        assert {cell_len(line) for line in screen_text(user.app).splitlines()} == {80}


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "language"), [("dpo", "en"), ("ppo", "zh")])
def test_the_form_of_a_preset(snap_compare, hub_cache, preset, language):
    async def run_before(pilot):
        await User(pilot).sees("addition")
        pilot.app._set_up(next(each for each in all_presets() if each.name == preset))
        await pressing("down", once="New run" if language == "en" else "新")(pilot)

    assert snap_compare(TillerApp(language=language), terminal_size=(80, 24), run_before=run_before)


@pytest.mark.slow
async def test_the_form_of_an_agent_has_its_rewards_and_no_model():
    """It is no snapshot, since it shows the path of the preset's reward file."""
    async with using() as user:
        await user.press("ctrl+t", *keys_to_open("disco-cartpole"))
        await user.sees("CartPole-v1", "学习率", "shaped · 文件")
        assert "LoRA" not in screen_text(user.app)


def shown(draft, view):
    return {key for keys in view.sections(draft, draft.texts(), set()).values() for key in keys}


def test_the_form_opens_on_the_essentials_and_hides_what_does_not_apply():
    draft = draft_of("addition")
    essentials, applying = shown(draft, View()), shown(draft, View(shows_all=True))
    assert {"model.name", "train.learning_rate", "rewards.near_miss.weight"} < essentials < applying
    assert len(essentials) < 20
    assert applying.isdisjoint({"lora.alpha", "data.max_pixels", "data.columns.chosen", "curriculum.target"})
    draft.type("lora.rank", "4")
    draft.type("curriculum.mode", "target-only")
    assert {"lora.alpha", "curriculum.target"} < shown(draft, View(shows_all=True))
    assert "data.max_pixels" in shown(draft_of("latex-ocr-small"), View(shows_all=True))


@pytest.mark.parametrize("wanted", ["warm", "WARM-UP", "train.warmup_steps", "warmup steps", "预热步数"])
def test_a_filter_finds_a_setting_by_its_label_or_key(wanted):
    assert "train.warmup_steps" in shown(draft_of("addition"), View(wanted=wanted))
    assert "train.steps" not in shown(draft_of("addition"), View(wanted=wanted))


def test_no_label_is_cut_short():
    name = "a_reward_whose_name_goes_on_and_on"
    draft = draft_of("addition", {"rewards": f"some.py:{name}"})
    draft.add_reward()
    drawn = [line.drawn(76).plain for line in lines_of(draft, draft.sections(), draft.texts(), set(), "seed", None)]
    for label in (f"{name} · Weight", "Evaluation temperature", "Gradient checkpointing"):
        assert any(f" {label} " in line for line in drawn), label


@pytest.mark.slow
async def test_a_run_is_made_from_a_file_of_ones_own(tmp_path, chat_model, hub_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SFT_FIRST, "train.steps", 2)
    write_rows(
        tmp_path / "sums.jsonl", [{"id": n, "sum": f"{n}+1?", "is": {"is": n + 1}, "by": n % 2} for n in range(9)]
    )
    (tmp_path / "broken.jsonl").write_text("{")
    async with using() as user:
        await user.press("n", "enter")
        await user.sees("not valid JSON")
        await user.press(*"su", "enter")
        await user.sees("9 rows", "prompt ← sum", "answer ← is", "Which column is the prompt?")
        await user.press(*"by", "enter")
        await user.sees("prompt ← by", "Which column is the answer?")
        await user.press("escape", "enter")
        for title in ("Which column is the answer?", "Which method?", "What should the model be told?"):
            await user.sees(title)
            await user.press("enter")
        await user.sees("Which model?", "270 MB download, fits")
        user.app.screen.query_one("Input").value = str(chat_model)
        await user.press("enter")
        await user.sees("Which reward?", "json_match", "Write my own")
        await user.press("enter")
        await user.sees("New run · sums", "usually")
        await user.fills({"train.steps": "1", "method.num_generations": "2", "name": "my sums"})
        await user.sees("cannot name a run")
        await user.fills({"name": "mine"})
        await user.press("enter")
        await user.sees("It needs SFT first", "Run SFT first, and then grpo")
        await user.press("enter")
        await user.until(lambda: user.app.followed and user.app.followed.session.name == "mine")
        await user.sees("✓ finished")
    assert [find_session(name).settings.reward_names for name in ("mine-sft", "mine")] == [["json_match"]] * 2
    assert "mine-sft" in find_session("mine").settings.model.adapter


def test_the_form_of_a_method_with_no_model_has_neither_model_nor_data():
    draft = draft_of("short-answers", {"method.name": "disco", "model.name": "typed/earlier"})
    assert list(draft.sections()) == ["Method", "Training", "Rewards"]
    assert draft.texts()["train.learning_rate"] == "0.0003"
    assert (draft.settings().train.learning_rate, draft.settings().rewards) == (3e-4, [])
    assert set(draft_of("gspo-lab", {"method.name": "dpo"}).problems()) == {"model.name", "data.source"}
