import numpy as np
import pytest
import regex

from sessions.diagnoses.onset import find_onset
from sessions.store.revisions import Edit, propose
from sessions.store.writer import Writer
from tests.builders.sessions import written_session


@pytest.fixture
def padded(tmp_path, chat_model):
    """From step 11, more and more completions end in a flourish. The reward is their length."""

    def texts(step, group):
        with_it = min(4, max(0, step - 10) // 2 + (step > 10))
        return [f"{'abcdefgh'[(group + index) % 8]}{' I hope this helps' * (index < with_it)}" for index in range(5)]

    steps = {
        step: [("x", "Say: I hope this helps", "a", texts(step, group)) for group in range(8)] for step in range(1, 25)
    }
    return written_session(tmp_path / "project", chat_model, steps)


def test_a_rewards_pay_is_its_mean_difference_within_the_groups_that_have_both(tiller, written):
    [found] = tiller.json("explain", written.folder, "--regex", "b")
    assert [(each["step"], each["share"]) for each in found["steps"]] == [(1, 1 / 6), (2, 3 / 6), (3, 0)]
    assert found["rewards"] == {"vowels": pytest.approx(np.mean([3 - 1.5, 1.5 - 9, 2 - 1.5]))}
    assert (found["groups"], found["took_off"]) == (3, None)


def test_a_prompt_is_no_behaviour_and_the_edit_before_the_rise_is_named(tiller, padded):
    with Writer(padded) as writer:
        for step, changes in [
            (5, {"method.beta": 0.5}),
            (10, {"rewards.vowels.weight": 2.0}),
            (22, {"method.beta": 0.1}),
        ]:
            writer.commit(propose(padded.revision, padded.reward_code(), Edit(changes), step))
    [found] = tiller.json("explain", padded.folder, "--search", "HOPE tokens:>3")
    assert found["took_off"] in (10, 11)
    assert found["edit"] == {"step": 10, "changes": "rewards.vowels.weight = 2.0"}
    assert (found["steps"][0]["share"], found["rewards"], found["weighted"]) == (0, {"vowels": 18}, {"vowels": 36})


def test_with_no_pattern_the_phrase_is_found_once(tiller, padded):
    [found] = tiller.json("explain", padded.folder)
    [phrase] = found["phrases"]
    assert (phrase["phrase"], phrase["before"], phrase["after"]) == ("I hope this helps", 0, 0.8)
    assert not regex.search(phrase["pattern"], "HI hope this helpsome")
    assert found["rewards"] == {"vowels": 18}
    assert "vowels pays most for it: +18" in tiller("explain", padded.folder).stdout


@pytest.mark.parametrize("seed", range(20))
def test_an_onset_is_found_near_its_step_and_chance_has_none(seed):
    chance, steps = np.random.default_rng(seed), list(range(1, 201))
    rising = np.clip(0.1 + (np.array(steps) - 120) / 50, 0.1, 0.9)
    assert find_onset(steps, chance.binomial(32, rising).tolist(), [32] * 200).step == pytest.approx(121, abs=8)
    assert find_onset(steps, chance.binomial(32, 0.3, 200).tolist(), [32] * 200) is None


@pytest.mark.parametrize("matching", [[0], [0, 90], [90, 0], [0, 0, 90], [90, 0, 90, 0]])
def test_the_shortest_runs_have_an_onset_only_if_they_rise(matching):
    onset = find_onset(list(range(1, len(matching) + 1)), matching, [100] * len(matching))
    assert (onset and onset.step) == {(0, 90): 2, (0, 0, 90): 3, (90, 0, 90, 0): 3}.get(tuple(matching))


def test_bad_input_is_refused(tiller, written, endless):
    assert "not a regular expression" in tiller("explain", written.folder, "--regex", "(", status=2).output
    assert "no stored completions" in tiller("explain", endless(name="other").folder, status=2).output
    assert "No completion matches" in tiller("explain", written.folder, "--regex", "zzz").stdout


@pytest.mark.slow
def test_the_presets_exploit_and_its_reward_are_found_unaided(tiller):
    tiller("run", "reward-hacking", set=["train.eval_every=0"])
    [found] = tiller.json("explain", "reward-hacking-1")
    assert found["phrases"][0]["phrase"] == "a number of 4 or more digits"
    assert (list(found["rewards"]), 20 < found["took_off"] < 40) == (["closeness", "exact_match"], True)
