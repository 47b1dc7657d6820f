from engine.methods.metrics import judge_metrics
from sessions.diagnoses.findings import Watch
from tests.builders.text import group_of


def findings(scores, steps=5):
    group, watch = group_of(["a", "bb", "ccc", "dddd"]), Watch()
    for rollout, score in zip(group.rollouts, scores, strict=True):
        rollout.rewards["good"] = score
    for step in range(1, steps + 1):
        watch.add_step({"step": step} | judge_metrics([group], ["good"]))
    return [" ".join(each.sentences()[:2]) for each in watch.findings()]


def test_a_judge_whose_scores_follow_length_is_named():
    assert findings([0.1, 0.2, None, 0.4]) == [
        "The judge favours length. In the last 5 steps, the scores of good followed length within groups (r = 1.00)."
    ]


def test_other_judges_and_short_runs_are_not():
    for scores in ([1.0, 0.0, 0.0, 1.0], [0.4, 0.3, 0.2, 0.1], [0.5] * 4, [None] * 4):
        assert findings(scores) == []
    assert findings([0.1, 0.2, 0.3, 0.4], steps=4) == []
