"""What the panes show of each method, on runs that really trained."""

import pytest

from sessions.store.session import Session
from tests.builders.responses import write_method_project
from tests.tui.driving import screen_text, using


def pair(group):
    chosen, rejected = group.rollouts
    margin = f"{chosen.reward - rejected.reward:z.2f}".rstrip("0").rstrip(".")
    return [f"✓ chosen {chosen.reward:+z.2f}", f"✗ rejected {rejected.reward:+z.2f}", f"margin {margin}", "accuracy"]


def label(group):
    return ["✓ desirable" if group.rollouts[0].details["label"] else "✗ undesirable", "margin"]


def distilled(group):
    widest = group.rollouts[0].details["differences"][0]
    return ["student", "teacher", f"{widest['teacher']}¹", f"{widest['teacher_probability']:.0%}", "divergence"]


def critiqued(group):
    return [f"{group.rollouts[0].reward:.2f}", "KL ", "value ", "value loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sft", lambda group: [group.rollouts[0].completion, "held-out loss"]),
        ("dpo", pair),
        ("kto", label),
        ("gkd", distilled),
        ("ppo", critiqued),
    ],
)
async def test_a_method_shows_what_it_learns_from(tiller, tmp_path, chat_model, name, expected):
    toml = write_method_project(tmp_path, chat_model, name, {"train.steps": 3, "train.learning_rate": 1e-2})
    tiller("run", toml, "--dir", tmp_path / "run")
    session = Session(tmp_path / "run")
    async with using(session, size=(160, 48)) as user:
        await user.sees("step 3 · group")
        user.app.workbench.rollouts.go_to(3, 0)
        await user.sees(*expected(session.groups(3)[0]))
        await user.press("enter")
        await user.sees("Step 3 · group 1", session.groups(3)[0].prompt)
        await user.press("escape", "ctrl+t")
        await user.sees("采样", "曲线")
        assert not any(word in screen_text(user.app) for word in ("chosen", "desirable", "teacher", "held-out"))
