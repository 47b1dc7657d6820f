"""How a long run browses: `python benchmarks/browsing.py [--rollouts N] [--per-step N]`.

It writes a session of made-up rollouts, then drives the app on it in a fresh process and prints what each action takes.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from textual.widgets import Input

from engine.core.records import Group, Rollout
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.store.session import Session
from sessions.store.writer import create_session
from tui.app import TillerApp

_GROUP, _TOKENS = 8, 16
_RARE = "zebra"
_QUERIES = ("word7", _RARE, "bucket:b3 reward:>0.5", "is:cut", "/word1\\d/", "same:1-0", "/zeb+ra/", "sort:-reward")


def write_session(folder: Path, rollouts: int, per_step: int) -> Session:
    """The rare word is in the last step alone."""
    session = create_session(load_settings(find_toml("addition")), folder)
    steps = rollouts // per_step
    for step in range(1, steps + 1):
        session.rollouts.append(_group(step, number, step == steps).to_json() for number in range(per_step // _GROUP))
        figures = dict.fromkeys(("seconds", "loss", "grad_norm", "reward", "entropy", "length", "learning_rate"), 0.5)
        session.metrics.append([{"step": step, "reward_version": 1, "buckets": {}, **figures}])
    return session


def _group(step: int, number: int, is_rare: bool) -> Group:
    rollouts = []
    for index in range(_GROUP):
        texts = [f" word{(step + number + index * token) % 97}" for token in range(_TOKENS - 1)] + [
            f" {_RARE}" * is_rare
        ]
        reward = (step * 31 + index * 17) % 100 / 100
        rollout = Rollout(
            "".join(texts), [1234] * _TOKENS, [-0.1234567890123456] * _TOKENS, "stop" if index else "length"
        )
        rollout.rewards, rollout.reward, rollout.advantage, rollout.token_texts = {"score": reward}, reward, 0.5, texts
        rollouts.append(rollout)
    prompt = f"What is question {(step * 7 + number) % 5000}?"
    return Group(step, number, prompt, "42", f"b{number % 5}", {}, rollouts, 1, model_input=f"<s>{prompt}")


async def measure(session: Session) -> dict[str, float]:
    """Each action is timed until its result is drawn."""
    started, app = time.perf_counter(), TillerApp(session)

    async def until_drawn(pattern: str, since: float) -> float:
        while not any(re.search(pattern, line.text) for line in app.screen._compositor.render_strips()):
            await asyncio.sleep(0.02)
        return time.perf_counter() - since

    async def pressing(key: str, pattern: str) -> float:
        app.simulate_key(key)
        return await until_drawn(pattern, time.perf_counter())

    async with app.run_test(size=(120, 40)) as pilot:
        seconds = {"open": await until_drawn(f"Rollouts · step {session.steps_done} ", started)}
        seconds["jump to the first step"] = await pressing("g", "Rollouts · step 1 ")
        app.workbench.curves.focus()
        await pilot.pause()
        seconds["jump along a curve"] = await pressing("right", "Rollouts · step (?!1 )")
        await pilot.press("slash")
        for query in _QUERIES:
            app.screen.query_one(Input).value = "is:"  # A mistake, which empties the list.
            await until_drawn("0 found", 0)
            app.screen.query_one(Input).value = query
            seconds[f"first hits of `{query}`"] = await until_drawn("→  word", time.perf_counter())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--per-step", type=int, default=256)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        seconds = asyncio.run(measure(Session(arguments.measure)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            json.dumps(
                {name: f"{value:.2f} s" for name, value in seconds.items()} | {"peak memory": f"{peak / 1e6:.0f} MB"}
            )
        )
        return
    with tempfile.TemporaryDirectory() as home:
        os.environ["TILLER_HOME"] = home
        session = write_session(Path(home) / "sessions" / "long", arguments.rollouts, arguments.per_step)
        command = [sys.executable, __file__, "--measure", str(session.folder)]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        print(f"{session.steps_done} steps, in a log of {session.rollouts.size() / 1e6:.0f} MB\n")
    print("| action | takes |\n|---|---|")
    print("\n".join(f"| {name} | {value} |" for name, value in figures.items()))


if __name__ == "__main__":
    main()
