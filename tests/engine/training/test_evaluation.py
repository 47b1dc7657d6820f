import pytest

from engine.core.control import Control, HeldOutKeeper
from engine.core.errors import InputError
from engine.rewards.editable.latex import latex
from engine.settings.rewards import RewardSettings
from engine.settings.sweeps import arms_of
from engine.training.evaluation import transcription_metrics
from sessions.store.session import Session
from tests.builders.text import bare_settings, group_of, write_project, write_rows

ALWAYS = "def vowels(response, ground_truth):\n    return float(ground_truth != '')\n"


def test_a_row_past_the_prompt_limit_is_evaluated_and_one_past_the_model_fails(tiller, tmp_path, chat_model):
    changes = {"data.max_prompt_length": 30, "train.steps": 1, "curriculum": None}
    tiller("run", write_project(tmp_path, chat_model, changes, ALWAYS), "--dir", tmp_path / "run")
    # The model reads 512 tokens, and each character is one.
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": "a" * size, "answer": "a"} for size in (5, 90, 400, 600)])
    [result] = tiller.json("eval", tmp_path / "run", "--data", test)
    assert (result["rows"], result["skipped_rows"], result["pass_at_1"]) == (4, 1, {"all": 0.75})
    assert result["pass_at_k"]["1"] == result["overall_pass_at_1"] == result["start"]["overall_pass_at_1"]
    said = tiller("eval", tmp_path / "run", "--kept").stdout
    assert "pass@1 (vowels): all 0.75 [0.30, 0.95]  (rows too long for the model, counted as failed: 1)" in said


def test_editing_how_training_samples_does_not_move_the_evaluation(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, {"train.learning_rate": 0.0, "train.steps": 2})
    said = tiller("run", toml, "--dir", run := tmp_path / "run").stdout
    assert "no pass@1: set train.success" in said  # Its one reward counts vowels.
    tiller("resume", run, set=["method.temperature=0.1", "method.top_k=2", "train.steps=4"])
    before, after = ([each.rollouts[0].completion for each in Session(run).held_out_groups(step)] for step in (2, 4))
    assert before == after
    assert tiller.json("eval", run, "--set", "method.temperature=0.2")[0]["temperature"] == 0.2


def test_the_runs_of_a_sweep_over_temperature_are_evaluated_at_one():
    arms = arms_of(bare_settings({"sweep": {"method.temperature": [0.5, 1.5]}, "method.temperature": 0.7}))
    assert [arm.settings.evaluation_sampling.temperature for arm in arms] == [0.7, 0.7]


def test_a_transcription_is_exact_only_in_the_right_case():
    groups = [group_of([r"\delta x", r"\Delta x"], answer=r"\Delta x")]
    assert transcription_metrics(groups, [RewardSettings(name="latex")], has_images=True)["exact_match"] == 0.5
    assert latex(r"\Delta x", r"\Delta x") - latex(r"\delta x", r"\Delta x") == pytest.approx(0.15 + 0.8 / 8)


SEEN = "def vowels(response, answer):\n    print(answer)\n    return float(answer == 'a')\n"
SCORED = {"rewards": [{"name": "vowels", "file": "rewards.py"}], "train.eval_max_length": 3}


@pytest.mark.parametrize(
    "name", ["sft", "kto", *(pytest.param(each, marks=pytest.mark.slow) for each in ("dpo", "gkd"))]
)
def test_rewards_score_held_out_samples_against_the_response_and_leave_training_alone(build_method, tmp_path, name):
    plain, scored = build_method(name), build_method(name, SCORED)
    (tmp_path / "rewards.py").write_text(SEEN)
    scored.close()  # Its worker starts again, and reads the new file.
    figures = scored.evaluate(keeper := HeldOutKeeper(Control()))
    answers = [group.answer for group in keeper.groups]
    assert answers
    assert set(answers) <= {"a", "ae", "aei"}  # Never a rejected response, or one labelled false.
    assert figures["overall_pass_at_1"]["value"] == pytest.approx(answers.count("a") / len(answers))
    assert all(group.rollouts[0].length <= 3 for group in keeper.groups)
    assert figures["loss"] == plain.evaluate(Control())["loss"]
    assert scored.step(Control()).metrics == plain.step(Control()).metrics


def test_a_reward_that_nothing_could_use_is_refused(build_method):
    with pytest.raises(InputError, match="writes no replies to score"):
        build_method("reward", SCORED)
    with pytest.raises(InputError, match="is plain text"):
        build_method("sft", SCORED, rows=[{"text": f"abc {n}"} for n in range(8)])
