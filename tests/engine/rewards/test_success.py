import pytest

from engine.core.records import Group, Rollout
from engine.rewards.success import success_candidates
from tests.builders.text import bare_settings

CODE = """
from elsewhere import imported
from json import loads as packaged

def formatted(completions, answer, **kwargs):
    return [float("<a>" in each) for each in completions]

def short(text, truth):
    return len(text) < 9

def correct(completions, answer, **kwargs):
    return [1.0 if each == right else None for each, right in zip(completions, answer)]

def by_key(completions, **kwargs):
    return [each in right for each, right in zip(completions, kwargs["solution"])]

def by_place(text, wanted):
    return text == wanted

partly = functools.partial(by_place, strict=True)

def logging(completions, **kwargs):
    kwargs.get("log_metric")("count", len(completions))

def tested(completions, tests, **kwargs):
    return [run(each, own) if own else None for each, own in zip(completions, tests)]

def within(completions, limit, **kwargs):
    return [len(each) < own for each, own in zip(completions, limit)]
"""
BUILT_IN = {"exact_match": {}, "cer": {}, "length": {}, "regex": {"pattern": "a"}, "math_verify": {}}


@pytest.fixture
def candidates(tmp_path):
    (tmp_path / "rewards.py").write_text(CODE)
    (tmp_path / "elsewhere.py").write_text("imported = lambda response, ground_truth: response == ground_truth")

    def finding(names, changes=None):
        own = {"file": str(tmp_path / "rewards.py")}
        rewards = [{"name": name, **BUILT_IN.get(name, own)} for name in names.split()]
        return success_candidates(bare_settings({"rewards": rewards} | (changes or {})))

    return finding


def group(number, bucket=None, **scores):
    """Each reward has a score for each completion."""
    rollouts = [
        Rollout("", [], [], "stop", dict(zip(scores, each, strict=True))) for each in zip(*scores.values(), strict=True)
    ]
    return Group(1, number, f"prompt {number}", None, bucket, {}, rollouts)


@pytest.mark.parametrize(
    ("names", "counted"),
    [
        ("regex exact_match", "exact_match"),
        ("length math_verify", "math_verify"),
        ("formatted short logging correct", "correct"),
        ("formatted by_key", "by_key"),
        ("short by_place", "by_place"),
        ("within partly", "partly"),
        ("packaged imported", "imported"),
        ("within correct", "correct"),
        ("cer exact_match", "exact_match"),
        ("formatted cer", "cer"),
        ("formatted tested", "tested"),
        ("formatted", None),
        ("regex length short logging", None),
        ("exact_match correct", None),
        ("tested within", None),
    ],
)
def test_pass_at_1_counts_the_reward_that_compares_with_the_answer_or_none(candidates, names, counted):
    figures = candidates(names).figures([group(0, **{name: [1.0] for name in names.split()})])
    assert (figures["success"], figures["pass_at_1"]) == (counted, {"all": 1.0} if counted else {})


def test_a_named_reward_counts_whatever_it_reads_and_a_penalty_never_does(candidates):
    groups = [group(0, formatted=[1.0], correct=[0.0], exact_match=[0.0])]
    assert candidates("correct formatted", {"train.success": "formatted"}).among(groups).name == "formatted"
    assert candidates("correct exact_match", {"rewards.correct.weight": -1}).among(groups).name == "exact_match"


def test_an_unscored_completion_does_not_pass(candidates):
    groups = [group(0, correct=[1.0, None], within=[1.0, 1.0]), group(1, correct=[None, None], within=[1.0, 1.0])]
    assert candidates("within correct").figures(groups)["pass_at_1"] == {"all": 0.25}
    assert candidates("within correct").figures(groups[1:])["pass_at_1"] == {"all": 0.0}


@pytest.mark.parametrize("changes", [{}, {"train.success": "correct"}])
def test_where_rewards_cover_rows_of_their_own_a_row_is_judged_by_its_own(candidates, changes):
    groups = [
        group(0, "sums", correct=[1.0, 0.0], tested=[None, None], within=[1.0, 1.0]),
        group(1, "code", correct=[None, None], tested=[1.0, 1.0], within=[0.0, 0.0]),
    ]
    figures = candidates("within correct tested", changes).figures(groups)
    assert (figures["success"], figures["pass_at_1"]) == ("correct, tested", {"sums": 0.5, "code": 1.0})


def test_the_overall_figure_weights_rows_and_counts_those_that_could_not_be_sampled(candidates):
    groups = [group(0, "rare", exact_match=[1.0]), *(group(n, "common", exact_match=[0.0]) for n in range(1, 9))]
    figures = candidates("exact_match").figures(groups, {"rare": 2, "common": 8})
    assert figures["pass_at_1"] == {"rare": 0.5, "common": 0.0}
    assert figures["overall_pass_at_1"] == pytest.approx({"value": 0.1, "low": 0.0179, "high": 0.4042}, abs=1e-4)


def test_repeats_of_a_prompt_do_not_narrow_the_interval(candidates):
    groups = [group(number, exact_match=[number % 2]) for number in range(10)]
    once, often = (candidates("exact_match").figures(groups * times)["overall_pass_at_1"] for times in (1, 5))
    assert once == often
