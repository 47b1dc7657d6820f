"""Each diagnosis, mostly on a real run of the addition student that is built to have its fault."""

import re
from typing import get_args

import pytest

from engine.methods.metrics import judge_metrics
from engine.settings.tables import Diagnosis, TrainSettings
from sessions.diagnoses.findings import SENTENCES, Watch
from tests.builders.text import group_of, write_project

SMALL = ["train.batch_size=8", "train.eval_every=0", "train.checkpoint_every=0", "method.track_kl=false"]


def diagnosed(tiller, name="addition-1"):
    return {row["name"]: row for row in tiller.json("diagnose", name)}


def rewarding(tmp_path, expression):
    (tmp_path / "faulty.py").write_text(f"def faulty(response, truth): return {expression}")
    return [f"rewards=[{{ name = 'faulty', file = '{tmp_path / 'faulty.py'}' }}]", "curriculum="]


@pytest.mark.slow
def test_a_hopeless_bucket_ties_gives_a_constant_reward_and_moves_nothing(tiller):
    hopeless = ["train.steps=12", "curriculum.mode=target-only", "train.pause_on=[]"]
    output = tiller("run", "addition", set=[*SMALL, *hopeless]).stdout
    found = diagnosed(tiller)
    assert {name: row["step"] for name, row in found.items()} == {"stuck": 1, "ties": 5, "stalled": 5, "constant": 10}
    assert "exact_match gave 0" in found["constant"]["evidence"]
    assert "every group tied, so there were 0 updates" in found["stalled"]["evidence"]
    assert "Raise" not in found["stalled"]["advice"]
    assert output.count("Most groups tie. 100% did") == 1


@pytest.mark.parametrize(
    ("name", "changes"), [("stalled", ["train.learning_rate=1e-12"]), ("cut", ["method.max_completion_length=2"])]
)
@pytest.mark.slow
def test_a_wrong_setting(tiller, name, changes):
    tiller("run", "addition", set=[*SMALL, "train.steps=6", *changes])
    assert list(diagnosed(tiller)) == [name]


@pytest.mark.slow
def test_entropy_collapses_on_one_rewarded_answer(tiller, tmp_path):
    faulty = rewarding(tmp_path, "response.count('1') - len(response)")
    tiller("run", "addition", set=[*SMALL, *faulty, "train.steps=30", "train.learning_rate=3e-3"])
    assert "entropy" in diagnosed(tiller)


@pytest.mark.slow
def test_reward_follows_length(tiller, tmp_path):
    longer = ["method.max_completion_length=12", "method.temperature=1.5", "train.learning_rate=1e-3"]
    tiller("run", "addition", set=[*SMALL, *rewarding(tmp_path, "len(response)"), *longer, "train.steps=25"])
    assert "length" in diagnosed(tiller)


@pytest.mark.slow
def test_kl_jumps_with_the_learning_rate(tiller):
    tiller("run", "addition", set=[*SMALL, "method.track_kl=true", "train.steps=8"])
    assert diagnosed(tiller) == {}
    tiller("resume", set=["train.learning_rate=1e-2", "train.steps=11"])
    assert "at step 10" in diagnosed(tiller)["kl"]["evidence"]


@pytest.mark.parametrize(("last", "names"), [([3.0, 0.2, 0.2], []), ([3.0, 0.2, 3.0, 4.0], ["kl"])])
def test_one_steps_kl_is_no_jump_and_hides_none(last, names):
    watch = Watch()
    for step, kl in enumerate([0.2] * 10 + last):
        watch.add_step({"step": step, "kl": kl})
    assert [finding.name for finding in watch.findings()] == names


@pytest.mark.slow
def test_a_hacked_reward_pauses_the_run_once(tiller):
    output = tiller("run", "reward-hacking", set=["train.pause_on=held_out,kl", "train.steps=26"], status=1).output
    assert "Paused, as train.pause_on asks. Training reward rises while the held-out figure falls." in output
    [listed] = tiller.json("list")
    assert (listed["state"], listed["step"], "pass@1 (exact_match) from 0.3" in listed["reason"]) == (
        "paused",
        24,
        True,
    )
    assert "Finished at step 26" in tiller("resume").stdout
    assert diagnosed(tiller, "reward-hacking-1")["held_out"]["lasts"]


def test_an_unknown_diagnosis_is_refused(tiller):
    assert "'stalled'" in tiller("run", "addition", set=["train.pause_on=tie"], status=2).output


def test_every_diagnosis_can_pause_a_run_and_the_help_names_it():
    named = re.findall(r"`(\w+)`", TrainSettings.model_fields["pause_on"].description)
    assert {"all", *SENTENCES} == set(get_args(Diagnosis)) == set(named)


@pytest.mark.slow
def test_a_collapse_is_told(tiller):
    tiller("run", "addition", set=["train.learning_rate=2e-3", "train.batch_size=8", "train.steps=10"])
    found = diagnosed(tiller)
    assert ("pass@1 (exact_match) went from 0.2" in found["collapse"]["evidence"], "kl" in found) == (True, True)


def findings(steps, evaluations=()):
    watch = Watch()
    for step, metrics in enumerate(steps, 1):
        watch.add_step({"step": step, "learning_rate": 1e-5, **metrics})
    for step, figures in enumerate(evaluations):
        watch.add_evaluation({"step": step, "rows": 300, **figures})
    return {finding.name: " ".join(finding.sentences()) for finding in watch.findings()}


def test_completions_that_are_all_cut_are_told_at_once_and_before_the_ties_that_they_cause():
    step = {"cut_fraction": 1.0, "tied_fraction": 1.0, "reward": 0.0, "weight_change": 0.0, "updates": 0}
    assert list(findings([step])) == ["cut"]
    assert list(findings([step] * 5)) == ["cut", "ties", "stalled"]
    assert findings([step | {"cut_fraction": 0.6}]) == {}


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        ({"tied_fraction": 1.0}, "No learning rate can help"),
        ({"grad_norm": None}, "lower"),
        ({}, "Raise train.learning"),
    ],
)
def test_still_weights_get_the_advice_for_their_cause(step, advice):
    assert advice in findings([{"reward": 0.0, "weight_change": 0.0, **step}] * 5)["stalled"]


def test_a_fall_is_a_collapse_unless_it_is_noise_or_another_rewards_figure():
    def passing(share, reward="right"):
        return {"pass_at_1": {"all": share}, "success": reward}

    assert list(findings([{"reward": 0.1}] * 2, [passing(0.2), passing(0.05)])) == ["collapse"]
    assert findings([{"reward": 0.1}] * 6, [passing(0.2), passing(0.17)]) == {}
    assert findings([{"reward": 0.1}] * 6, [passing(1.0, "format"), passing(0.4)]) == {}
    assert "overfits" in findings([{}] * 6, [{"loss": 2.0}, {"loss": 1.0}, {"loss": 1.5}])["collapse"]


@pytest.mark.parametrize(("passed", "said"), [(0.98, "pass@1 (right) is 0.98. If the"), (0.6, "fork from before")])
def test_low_entropy_is_no_reason_to_go_back_once_the_task_is_solved(passed, said):
    steps = [{"reward": 0.5, "entropy": entropy} for entropy in [2.0] * 2 + [0.01] * 5]
    assert said in findings(steps, [{"pass_at_1": {"all": passed}, "success": "right"}])["entropy"]


def test_tools_that_are_never_called_are_told_unless_there_are_none():
    step = {"tools_offered": 2, "tool_calls": 0.0}
    assert list(findings([step] * 5)) == ["uncalled"]
    assert findings([step] * 4 + [step | {"tool_calls": 0.03}]) == findings([step | {"tools_offered": 0}] * 5) == {}


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"tool_calls": 2.0, "unparsed_calls": 2.0}, {"unparsed": "100% of the calls"}),
        ({"tool_calls": 2.0, "unparsed_calls": 1.0}, {}),
        ({"tool_calls": 0.01, "unparsed_calls": 0.01}, {}),
        (
            {"tools": {"add": {"calls": 9, "errors": 1}, "look": {"calls": 4, "errors": 4}}},
            {"tool": "look failed in 8 of its 8 calls"},
        ),
        ({"tools": {"look": {"calls": 1, "errors": 1}}}, {}),
        ({"turn_limit_fraction": 1.0}, {"turn_limit": "100% were stopped"}),
        ({"turn_limit_fraction": 0.97}, {}),
    ],
)
def test_what_goes_wrong_in_episodes_needs_no_trend_but_needs_evidence(figures, expected):
    watch = Watch()
    for step in (1, 2):
        watch.add_step({"step": step, **figures})
    found = {finding.name: finding.sentences()[1] for finding in watch.findings()}
    assert found.keys() == expected.keys()
    assert all(found[name].startswith(evidence) for name, evidence in expected.items())


@pytest.mark.parametrize(("steps", "span"), [(1, "in the last step,"), (2, "in the last 2 steps,")])
def test_evidence_counts_its_steps_in_english(steps, span):
    watch = Watch()
    for step in range(steps):
        watch.add_step({"step": step + 1, "cut_fraction": 1.0})
    assert span in watch.findings()[0].sentences()[1]


def of_a_judge(scores, steps=5):
    group, watch = group_of(["a", "bb", "ccc", "dddd"]), Watch()
    for rollout, score in zip(group.rollouts, scores, strict=True):
        rollout.rewards["good"] = score
    for step in range(1, steps + 1):
        watch.add_step({"step": step} | judge_metrics([group], ["good"]))
    return [" ".join(each.sentences()[:2]) for each in watch.findings()]


def test_a_judge_whose_scores_follow_length_is_named():
    assert of_a_judge([0.1, 0.2, None, 0.4]) == [
        "The judge favours length. In the last 5 steps, the scores of good followed length within groups (r = 1.00)."
    ]


def test_other_judges_and_short_runs_are_not():
    for scores in ([1.0, 0.0, 0.0, 1.0], [0.4, 0.3, 0.2, 0.1], [0.5] * 4, [None] * 4):
        assert of_a_judge(scores) == []
    assert of_a_judge([0.1, 0.2, 0.3, 0.4], steps=4) == []


@pytest.mark.parametrize(
    ("failures", "proved_at"),
    [([32] * 12, [5]), ([4] * 12, [10]), ([32] * 3 + [0] + [32] * 12, []), ([0] + [32] * 12, [])],
)
def test_a_run_is_stuck_only_from_its_first_step_and_proves_so_once(failures, proved_at):
    watch, proved = Watch(), []
    for step, count in enumerate(failures, 1):
        watch.add_step({"step": step, "reward": 0.0} | ({"failed_completions": count} if count else {}))
        assert ("stuck" in [each.name for each in watch.findings()]) == all(failures[:step])
        proved += [step] if watch.has_just_proved_stuck() else []
    assert proved == proved_at


@pytest.mark.slow
def test_a_stuck_run_says_so_at_once_then_pauses_and_can_go_on(tiller, tmp_path, chat_model):
    never = "def vowels(response, answer):\n    return float(response == answer)\n"
    changes = {"train.steps": 6, "train.eval_every": 0, "train.batch_size": 5, "curriculum": None}
    said = tiller("run", write_project(tmp_path, chat_model, changes, never), status=1).output
    assert "! step 1  Every group has tied at failure" in said
    assert " --sft-first\nSaved at step 5." in said
    assert "first 100 completions" in diagnosed(tiller, "run-1")["stuck"]["evidence"]
    assert "Finished at step 6" in tiller("resume").stdout


@pytest.mark.parametrize(("fell_back", "told"), [(True, "was redone"), (False, "does no better")])
def test_a_disagreement_with_the_sampler_is_told_at_once(fell_back, told):
    found = {"gap": None, "limit": 0.002, "plain_gap": 1e-6 if fell_back else None, "fell_back": fell_back}
    assert told in findings([{"disagreement": found}])["gap"]


@pytest.mark.parametrize(
    ("worse_in", "worse_kinds", "told"),
    [
        (["accuracy", "empty"], ["facts"], "accuracy is 20%, against the base model's 50%. Set train.replay"),
        (["empty"], [], "30% of its general replies are empty, against the base model's 0%."),
        ([], ["facts"], "accuracy on facts is 40%, against the base model's 80%."),
    ],
)
def test_forgetting_names_what_fell_and_ends_with_a_clear_check(worse_in, worse_kinds, told):
    general = {"worse": True, "worse_in": worse_in, "worse_kinds": worse_kinds}
    general |= {"before": {"accuracy": {"value": 0.5}, "empty": 0}, "after": {"accuracy": {"value": 0.2}, "empty": 0.3}}
    worse = {"general": general | {"by_kind": {"facts": {"before": 0.8, "after": 0.4}}}}
    assert told in findings([{}], [worse])["forgetting"]
    assert not findings([{}], [worse, {"general": {"worse": False}}])


@pytest.mark.parametrize(
    ("step", "is_advised"), [({}, True), ({"curriculum": {}}, False), ({"tied_fraction": 1.0}, False)]
)
def test_ties_advise_the_curriculum_where_it_can_help(step, is_advised):
    found = findings([{"tied_fraction": 0.9, "reward": 0.1} | step] * 5)
    assert ("per-prompt" in found["ties"]) == is_advised
