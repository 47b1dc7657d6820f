import mlx.core as mx
import pytest

from engine.core.control import Control
from engine.general.asking import Asker, Reply
from engine.general.base import Base
from engine.general.check import run_check, side_by_side, summary
from engine.general.drift import summed_kl
from engine.host.home import home
from engine.models.load import load_policy
from engine.settings.loading import validate
from tests.builders.general import write_literate_model
from tests.builders.text import TEMPLATE

CONTROL = Control()


def policy_of(folder, **tables):
    document = {"model": {"name": str(folder)}, "data": {"source": "/rows.jsonl"}, "method": {"name": "sft"}}
    document["train"] = {"fast_paths": []}
    return load_policy(
        validate({name: document.get(name, {}) | tables.get(name, {}) for name in document | tables}), CONTROL
    )


def disturbed(policy):
    mx.random.seed(0)
    policy.set_weights({name: each + 0.1 * mx.random.normal(each.shape) for name, each in policy.weights().items()})
    return policy


def rows(kind, count, before, after, **flaws):
    fine = {"empty": False, "cut": False, "repeating": False}
    then, now = fine | {"text": "then", "accuracy": before}, fine | {"text": "now", "accuracy": after} | flaws
    return [{"prompt": "?", "kind": kind, "before": then, "after": now}] * count


def test_a_shown_fall_is_worse_and_luck_is_not():
    steady = rows("facts", 80, True, True) + rows("sums", 80, False, False)
    fallen = summary(steady + rows("facts", 6, True, False) + rows("sums", 6, True, False))
    assert (fallen["worse"], fallen["worse_in"], fallen["change"]["value"]) == (True, ["accuracy"], -12 / 172)
    assert fallen["lost"][0] == {"prompt": "?", "kind": "facts", "before": "then", "after": "now"}
    assert not summary(steady + rows("facts", 6, True, False) + rows("facts", 3, False, True))["worse"]
    assert not summary(steady + rows("sums", 40, False, False, cut=True))["worse"]
    for flaw in ("empty", "repeating"):
        assert summary(steady + rows("sums", 12, False, False, **{flaw: True}))["worse_in"] == [flaw]


def test_a_gain_in_one_kind_hides_no_loss_in_another():
    found = summary(rows("facts", 60, True, True) + rows("facts", 10, True, False) + rows("sums", 10, False, True))
    assert (found["worse"], found["worse_in"], found["worse_kinds"]) == (True, [], ["facts"])
    assert found["by_kind"]["facts"] == {"prompts": 70, "before": 1, "after": 60 / 70}


@pytest.mark.parametrize("rank", [4, 0])
def test_before_is_the_base_and_the_policy_is_left_as_it_was(literate, rank):
    policy = policy_of(literate, lora={"rank": rank})
    [fresh], unchanged = side_by_side(Base(policy), ["Who are you?"], CONTROL), run_check(Base(policy), CONTROL)
    assert fresh["before"] == fresh["after"]
    assert (unchanged["worse"], unchanged["kl"]) == (False, pytest.approx(0, abs=1e-6))
    for path in home().glob("general/*"):
        path.write_text("damaged")
    weights = disturbed(policy).weights()
    [moved] = side_by_side(Base(policy), ["Who are you?"], CONTROL)
    assert moved["before"] == fresh["before"] != moved["after"]
    assert run_check(Base(policy), CONTROL)["kl"] > 0.01
    assert all(each is weights[name] for name, each in policy.weights().items())


def test_the_base_is_asked_once_for_every_task_and_again_if_it_changes(literate, monkeypatch):
    first = run_check(Base(disturbed(policy_of(literate))), CONTROL)
    asked, usual = [], Base._model
    monkeypatch.setattr(Base, "_model", lambda *arguments: asked.append(1) or usual(*arguments))
    task = {"system": "say ab", "instruction": "say", "template_options": {"opens": True}, "chat_template": False}
    assert run_check(Base(disturbed(policy_of(literate, data=task))), CONTROL) == first
    assert not asked
    run_check(Base(policy_of(literate, model={"quantize": 4})), CONTROL)
    assert asked


def test_the_drift_is_a_kl_that_takes_the_unlikely_tokens_as_one(literate):
    policy = policy_of(literate)
    base, prompt = Base(policy), Asker(policy).question("Who are you?", 4)
    [sequence] = base.sequences([prompt], base.replies([prompt], 4, CONTROL), CONTROL)

    def probabilities():
        logits = policy.network(mx.array([prompt.token_ids + sequence.reply[:-1]]))
        return mx.softmax(logits[0, len(prompt) - 1 :], axis=-1)

    before = probabilities()
    disturbed(policy)
    likeliest = [mx.take_along_axis(each, mx.argsort(-before)[:, :8], axis=-1) for each in (before, probabilities())]
    p, q = (mx.concatenate([each, 1 - each.sum(axis=-1, keepdims=True)], axis=-1) for each in likeliest)
    assert summed_kl(policy, [sequence], CONTROL) == pytest.approx((p * mx.log(p / q)).sum().item(), rel=1e-3)


def test_a_model_that_always_thinks_gets_room_and_is_judged_by_its_answer(tmp_path):
    template = TEMPLATE.replace("if opens", "if true")
    policy = policy_of(write_literate_model(tmp_path, template=template))
    asker = Asker(policy)
    prompt = asker.question("Who are you?", 4)
    assert len(asker.write(policy, [prompt], 4, CONTROL.poll, 9)[0].token_ids) == 9
    for written, answer in ((" France", ""), (" Japan</think> France", "France")):
        assert asker.answer(prompt, Reply(policy.chat.tokens_going_on(written), False)) == answer


def test_a_model_with_no_template_continues_a_question_and_its_answer(tmp_path):
    policy = policy_of(write_literate_model(tmp_path, template=None))
    prompt = (asker := Asker(policy)).question("Who are you?", 4)
    assert policy.chat.as_seen(prompt.token_ids) == "<s>Q: Who are you?\nA:"
    assert asker.answer(prompt, Reply(policy.chat.tokens_going_on(" France\nQ:"), False)) == "France"


def test_there_is_no_check_of_a_model_that_cannot_hold_the_prompts(chat_model, tmp_path):
    for model in (chat_model, write_literate_model(tmp_path, max_position_embeddings=12)):
        assert run_check(Base(policy_of(model)), CONTROL) is None
