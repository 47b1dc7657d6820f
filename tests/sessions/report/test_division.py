import numpy as np
import pytest

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.methods.success import PassRule, Success
from sessions.compare.figures import Figure, Measurement, pass_at, total_reward
from sessions.report.division import KINDS, SortedRow, divide, sort_replies
from tests.builders.text import bare_settings


def divided(before, after):
    """Each side is a list of rows, and each row a list of its replies' kinds."""
    passed = [[row.count("right") / len(row) for row in side] for side in (before, after)]
    figure = Figure("pass@1", passed, list(map(str, range(len(before)))))
    return divide(figure, *([SortedRow(row, 0.0, 0.0) for row in side] for side in (before, after)))


def groups_of(replies, answer="12"):
    """A row for each reply, which is a text with its scores. One that ends in … was cut."""
    rollouts = [
        Rollout(text, [], [], "length" if "…" in text else "stop", scores, sum(scores.values()))
        for text, scores in replies
    ]
    return [Group(0, row, f"question {row}", answer, None, {}, [each]) for row, each in enumerate(rollouts)]


def test_the_parts_add_up_to_the_gain():
    for before, after in np.random.default_rng(0).choice(KINDS, (20, 2, 15, 4)).tolist():
        found = divided(before, after)
        assert sum(found["parts"].values()) == pytest.approx(found["gain"]["value"])
        assert found["format"]["value"] + found["skill"]["value"] == pytest.approx(found["gain"]["value"])
        assert found["skill"]["value"] == pytest.approx(found["parts"]["wrong"])


@pytest.mark.parametrize(
    ("before", "after", "verdict", "share"),
    [
        (["refused", "wrong"], ["right", "wrong"], "format", 1),
        (["cut", "cut"], ["right", "wrong"], "format", 1),
        (["wrong", "wrong"], ["right", "refused"], "skill", 0),
        (["refused", "wrong"], ["right", "right"], "both", 0.5),
        (["cut", "wrong"], ["wrong", "refused"], None, None),
    ],
)
def test_a_gain_goes_to_the_failures_that_became_rarer(before, after, verdict, share):
    found = divided([before] * 30, [after] * 30)
    assert (found["verdict"], found["format_share"]) == (verdict, share)


def test_replies_are_sorted_by_the_answer_and_by_the_runs_own_reward(tmp_path):
    (file := tmp_path / "rewards.py").write_text("def even(response, answer):\n    return response in ('4', answer)\n")
    replies = {"4": 1, "It is 12.": 0, "```\n4\n```": 0, "Let me…": 0, "12 is not 3": 0}
    groups = groups_of([(text, {"even": score}) for text, score in replies.items()])
    settings = bare_settings({"rewards": [{"name": "even", "file": str(file)}]})
    rows = sort_replies(settings, PassRule((Success("even"),)), groups, Control())
    assert [row.kinds for row in rows] == [["right"], ["refused"], ["refused"], ["cut"], ["wrong"]]


def test_a_reward_that_rose_for_a_pattern_or_for_a_dropped_wrapper_is_format():
    settings = bare_settings({"rewards": [{"name": "cer"}, {"name": "regex", "pattern": "^x"}]})
    sides = [("$$x+2$$", {"cer": 0.0, "regex": 0.0}), ("x+2", {"cer": 2 / 3, "regex": 1.0})]
    stages, rule = [Measurement(groups_of([side] * 20, "x+1"), 0) for side in sides], PassRule((Success("cer"),))
    found = divide(total_reward(stages), *(sort_replies(settings, rule, each.groups, Control()) for each in stages))
    assert found["verdict"] == "format"
    assert found["parts"] == pytest.approx({"style": 1, "refused": 2 / 3, "cut": 0, "wrong": 0})


def test_copies_of_a_row_are_no_more_evidence_and_rows_that_are_too_long_have_failed():
    rule = PassRule((Success("exact_match"),))
    sides = [groups_of([("", {"exact_match": score})] * 3) * 10 for score in (0.0, 1.0)]
    repeated, with_skipped = (pass_at(1, rule, [Measurement(side, skipped) for side in sides]) for skipped in (0, 10))
    assert repeated.change()["low"] < 0 < repeated.change()["value"] == 1
    assert (with_skipped.level(-1)["value"], with_skipped.change()["value"]) == pytest.approx((0.75, 0.75))
