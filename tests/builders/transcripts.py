"""Episodes that are written by hand, so that what each screen and command should make of them is known."""

from engine.core.records import Group, Rollout
from engine.data.rows.turns import reply_text
from engine.methods.advantages import group_advantages
from engine.methods.metrics import rollout_metrics
from engine.settings.loading import load_settings
from sessions.store.writer import Writer, create_session
from tests.builders.episodes import ADD, write_episodes

TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": {"type": "object"}}}
    for name in ("add", "look")
]
HOSTILE = "[bold red]markup[/] \x1b[2J\n» add(a=0)"


def said(text="", *calls):
    asked = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": asked} if asked else {})


def result(name, text):
    return {"role": "tool", "name": name, "content": text}


def episode(*turns, finish="stop", errors=(), reward=None):
    """A token for each of the model's characters, and one for each message of the environment's."""
    tokens = [
        (text, int(turn["role"] == "assistant"))
        for turn in turns
        for text in (reply_text(turn) if turn["role"] == "assistant" else [turn["content"][:20]])
    ]
    return Rollout(
        turns[-1]["content"],
        [5] * len(tokens),
        [-1.0 * is_models for _, is_models in tokens],
        finish,
        {} if reward is None else {"vowels": reward},
        reward,
        token_texts=[text for text, _ in tokens],
        turns=list(turns),
        mask=[is_models for _, is_models in tokens],
        episode={"errors": [dict(zip(("turn", "call", "tool", "kind"), each, strict=True)) for each in errors]},
    )


def played_group(step=1, seed=7):
    """The first two end with the same words."""
    add, look, broken = ("add", {"a": 1, "b": 2}), ("look", {"word": "é x"}), "{'error': 'no such word'}"
    rollouts = [
        episode(said("Sum.", add), result("add", "3"), said("It is 3"), reward=1.0),
        episode(
            *(said("", add, look), result("add", "3"), result("look", broken), said("It is 3")),
            errors=[(0, 1, "look", "raised")],
            reward=0.5,
        ),
        episode(
            *(said("<tool_call>{"), result("unknown", "{'error': 'not JSON'}"), said("", add)),
            errors=[(0, 0, "unknown", "unparsed")],
            finish="turns",
            reward=0.0,
        ),
        episode(said("", look), result("look", HOSTILE + "x" * 1_000_000), said("Odd"), reward=0.25),
    ]
    for rollout, advantage in zip(rollouts, group_advantages([each.reward for each in rollouts]), strict=True):
        rollout.advantage = advantage
    return Group(step, 0, "Add 1 and 2.", "3", None, {}, rollouts, 1, environment={"seed": seed, "tools": TOOLS})


def played_session(folder, model, steps=2):
    toml = write_episodes(folder, model, ADD, {"curriculum": None, "environment.tools": ["add"]})
    session = create_session(load_settings(toml), folder / "run")
    with Writer(session) as writer:
        for step in range(1, steps + 1):
            groups = [played_group(step, seed=step)]
            figures = {"step": step, "seconds": 1.0, "reward_version": 1, "loss": 0.0, "grad_norm": 1.0, "buckets": {}}
            writer.append_step(figures | rollout_metrics(groups), groups)
    return session
