"""What reads stored episodes: searches, explanations, pins, exports and the command line."""

import json
from contextlib import closing

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from sessions.diagnoses.explaining import explain
from sessions.formatting.transcripts import in_lines, in_one_line
from sessions.results.conversation import Conversation
from sessions.results.export_rows import training_rows
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.search import search
from sessions.store.home import find_session
from sessions.store.pins import read_pins
from sessions.store.writer import Writer
from sessions.tracking.reporter import _sample
from tests.builders.episodes import ADD, ECHO, call, script, write_episodes, write_model_with_habit
from tests.builders.transcripts import TOOLS, episode, played_group, played_session, result, said


@pytest.fixture
def played(tmp_path, chat_model):
    return played_session(tmp_path / "project", chat_model)


def found(session, typed):
    return [hit.index for hit in search(session, parse_query(f"step:1 {typed}"), Control())]


def test_an_episode_in_one_line():
    assert list(map(in_one_line, played_group().rollouts[:3])) == [
        "Sum. » add(a=1, b=2) ← 3 · It is 3",
        '» add(a=1, b=2) » look(word="é x") ← 3 ✗ no such word · It is 3',
        "<tool_call>{ ✗ not JSON · » add(a=1, b=2)",
    ]
    assert in_one_line(played_group().rollouts[0], 14) == "Sum. » …It is 3"


def test_an_error_in_the_last_turn_shows_though_no_result_was_kept():
    stopped = episode(said("", ("look", {})), finish="turns", errors=[(0, 0, "look", "timeout")])
    assert in_one_line(stopped) == "» look() ✗ look: timeout"


def test_a_tools_text_is_bounded_and_cannot_pass_for_a_call_or_an_error():
    lines = in_lines(played_group().rollouts[3], most=40).splitlines()
    assert lines[1:] == ["← [bold red]markup[/] \\x1b[2J", "  » add(a=0)xxxxx… (999,995 more characters)", "Odd"]
    honest = episode(said("", ("look", {})), result("look", "{'error': 'a word'}"), said("So"))
    assert in_one_line(honest) == "» look() ← {'error': 'a word'} · So"


@pytest.mark.slow
def test_a_search_reads_every_turn_and_filters_by_what_happened(played):
    expected = {
        **{"sum.": [0], "no such word": [1], "/^Odd$/": [3], "add(a=1, b=2)": [0, 1, 2], '/word="é x"/': [1, 3]},
        **{"turns:2": [0, 1, 2, 3], "turns:>2": [], "calls:2": [1, 2], "errors:>0": [1, 2], "errors:unparsed": [2]},
        **{"tool:look": [1, 3], "tool:look errors:raised": [1], "tool:add errors:raised": [], "finish:turns": [2]},
        **{"sort:-errors": [1, 2, 0, 3], f"tokens:{sum(played_group().rollouts[1].mask)}": [1]},
    }
    assert {typed: found(played, typed) for typed in expected} == expected
    assert {hit.group.step for hit in search(played, parse_query("same:1-0"), Control())} == {1, 2}


def test_a_filter_that_could_match_nothing_is_refused(played):
    refusals = {"tool:ad": "Its tools are add, look", "finish:turn": "stop, length, turns", "errors:bad": "unparsed"}
    for typed, advice in refusals.items():
        with pytest.raises(InputError, match=advice):
            found(played, typed)


def test_a_run_with_no_environment_has_no_episode_filters(written):
    for typed, advice in {"tool:add": "has no environment", "turns:>1": "no such filter"}.items():
        with pytest.raises(InputError, match=advice):
            found(written, typed)
    assert parse_query("tool:>1 errors:0").figures.keys() == {"tool", "errors"}


def test_explain_finds_what_an_earlier_turn_was_paid(played):
    [explanation] = explain(played, "look(", Control())
    assert explanation.shares == {1: 0.5, 2: 0.5}
    assert explanation.payments[0].difference == 0.375 - 0.5
    assert explanation.example.startswith("» add(a=1, b=2) » look(")


def test_the_command_line_prints_transcripts_and_counts(tiller, played):
    printed = tiller("rollouts", "run", "--step", 1).stdout
    assert "(turn limit)\n    | <tool_call>{\n    | ✗ not JSON\n    | » add(a=1, b=2)\n" in printed
    assert ("\x1b" in printed, len(printed) < 25_000) == (False, True)
    row, first = tiller.json("rollouts", "run", "--limit", 1)[0], played_group().rollouts[0]
    assert (row["turns"], row["mask"], row["tokens"]) == (first.turns, first.mask, len(first.token_ids) - 1)
    assert "turns 2.00  calls 1.50  errors 0.50  cut 0%  turn limit 25%" in tiller("metrics", "run").stdout


def test_a_trackers_table_has_whole_episodes(played):
    assert _sample(played, 1).rows[0][1] == "Sum.\n» add(a=1, b=2)\n← 3\nIt is 3"


def test_a_pin_tells_episodes_apart_by_every_turn_and_keeps_them(tiller, played):
    tiller("pin", "run", "1-0-0", "1-0-1")
    [pin] = read_pins(played)
    assert [side.rollout for side in pin.sides] == played_group().rollouts[:2]
    assert pin.worse.group.environment == {"seed": 1, "tools": TOOLS}


def test_exports_are_whole_conversations_with_their_tools(tiller, played, tmp_path):
    best, _, worst, _ = played_group().rollouts
    asked = {"prompt": [{"role": "user", "content": "Add 1 and 2."}], "tools": TOOLS, "step": 1, "reward": 1.0}
    for kind, responses in {
        "sft": {"completion": best.turns},
        "pairs": {"chosen": best.turns, "rejected": worst.turns},
    }.items():
        tiller("export", "run", "--as", kind, "--min-reward", 0, "--to", tmp_path / f"{kind}.jsonl")
        assert json.loads((tmp_path / f"{kind}.jsonl").read_text()) == asked | responses


@pytest.mark.parametrize(("tools", "count"), [(TOOLS, 0), ([], 1)])
def test_only_a_conversation_is_worth_imitating_up_to_the_turn_limit(played, tools, count):
    rollouts = [episode(said("5"), {"role": "user", "content": "lower"}, said("3"), finish="turns", reward=1.0)]
    with Writer(played) as writer:
        group = Group(3, 0, "Guess.", None, None, {}, rollouts, 1, environment={"seed": 3, "tools": tools})
        writer.append_step({"step": 3}, [group])
    assert len(list(training_rows(played, (3, 3), 0, as_pairs=False))) == count


def test_played_episodes_have_no_history_and_each_empty_prompt_is_another_task():
    conversation, asked = Conversation(plays=True), []
    for typed in ("", "Add.", None, ""):
        asked.append(conversation.again() if typed is None else conversation.next(typed))
        conversation.record(asked[-1], played_group().rollouts[:2])
    assert [(each.text, each.attempt, each.history) for each in asked] == [
        *(("", 0, []), ("Add.", 1, []), ("Add.", 2, []), ("", 3, []))
    ]
    assert [question for question, _ in conversation.exchanges] == asked


@pytest.mark.slow
def test_sft_and_dpo_read_exported_tool_calls_back(tiller, tmp_path, monkeypatch):
    changes = {"environment.tools": ["add"], "train.steps": 1, "train.eval_every": 0, "curriculum": None}
    toml = write_episodes(tmp_path, write_model_with_habit(tmp_path / "model"), ADD, changes)
    with closing(build_trainer(load_settings(toml), Control())) as trainer:
        chat = trainer.policy.chat
    script(monkeypatch, chat, lambda sample, turn: "a" * sample + "!" if turn else call("add", a=sample, b=2))
    tiller("run", toml)
    asked = {row["model_input"] for row in tiller.json("rollouts", "run-1")}
    for run, (kind, method) in enumerate([("sft", "sft"), ("pairs", "dpo")], 2):
        tiller("export", "run-1", "--as", kind, "--min-reward", 0, "--to", rows := tmp_path / f"{kind}.jsonl")
        own = [f"method.name={method}", f"data.source={rows}", "data.holdout=0"]
        tiller("run", toml, set=[*own, "data.max_length=2000"])
        read = tiller.json("rollouts", f"run-{run}")
        assert all(row["model_input"].startswith(tuple(asked)) for row in read)
        assert "\n5" in read[0]["model_input"].rpartition("</tool_call>")[2]
        assert '{"a": 3, "b": 2}' in read[0]["completion"]
        assert read[0]["completion"].endswith("aaa!")


@pytest.mark.slow
def test_real_episodes_are_pinned_rescored_by_another_file_and_played_in_a_chat(tiller, tmp_path, chat_model):
    tiller("run", write_episodes(tmp_path, chat_model, changes={"train.steps": 1, "train.eval_every": 0}))
    rollouts = find_session("run-1").groups(1)[0].rollouts
    worst, *_, best = sorted(range(4), key=lambda index: rollouts[index].reward)
    tiller("pin", "run-1", f"1-0-{best}", f"1-0-{worst}")
    [pin] = tiller.json("pins", "run-1")
    assert (pin["better_reward"], pin["better"]["turns"]) == (rollouts[best].reward, rollouts[best].turns)
    (tmp_path / "other.py").write_text(ECHO.replace("return sum(", "return -100 * sum("))
    [rescored] = tiller.json("rescore", "run-1", "--rewards", tmp_path / "other.py")
    assert rescored["steps"][0]["new"] < 0 < rescored["steps"][0]["old"]
    held_out, typed = map(json.loads, tiller("chat", "run-1", "--json", typed="\nhi\n").stdout.splitlines())
    assert (held_out["prompt"][:4], typed["prompt"][:3]) == ("say ", "hi ")
    assert [turn["role"] for turn in typed["start"]["turns"][:3]] == ["assistant", "user", "assistant"]
    assert "task: hi " in (printed := tiller("chat", "run-1", typed="hi\n").stdout)
    assert "\n  | ← ab" in printed
