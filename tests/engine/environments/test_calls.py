"""Whether a replay's results are those of the stored episode."""

from dataclasses import replace

import pytest

from engine.core.records import Rollout
from engine.environments.calls import Result, stored_calls
from tests.builders.text import group_of

LOOK = {"type": "function", "function": {"name": "look", "arguments": {}}}
TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [LOOK, LOOK]},
    {"role": "tool", "name": "look", "content": "a door"},
    {"role": "tool", "name": "look", "content": "{'error': 'look: OSError: dark'}"},
    {"role": "assistant", "content": "8"},
    {"role": "user", "content": "higher"},
    {"role": "assistant", "content": "9"},
]
PLAYED = [Result("From 1 to 15."), Result("a door"), Result(None, "raised", "OSError: dark"), Result("higher")]


def checks(finish, tools=("look",), responds=True):
    group = replace(group_of([], prompt="Guess. From 1 to 15."), environment={"seed": 1})
    return [check for _, check in stored_calls(group, Rollout("9", [], [], finish, turns=TURNS), tools, responds)]


@pytest.mark.parametrize(("finish", "last", "other"), [("stop", None, "lower"), ("turns", "lower", None)])
def test_each_reply_is_compared_and_so_is_how_the_episode_ended(finish, last, other):
    same, others = [*PLAYED, Result(last)], [*[Result("else")] * 4, Result(other)]
    assert [check(result) for check, result in zip(checks(finish), same, strict=True)] == [True] * 5
    assert [check(result) for check, result in zip(checks(finish), others, strict=True)] == [False] * 5


def test_a_tool_named_respond_is_not_given_the_turns_that_call_nothing():
    assert len(checks("stop", ["look", "respond"], responds=False)) == 3
