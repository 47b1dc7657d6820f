"""Teachers, references and reward models."""

import json

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from engine.core.control import Control
from engine.core.errors import InputError
from tests.builders.responses import rewritten, write_method_project, write_reward_model, write_teacher
from tests.builders.text import VOCABULARY, write_model, write_project


def conversation(prompt, completion):
    def turn(text):
        return [*(VOCABULARY.get(letter, 0) for letter in text), 3]

    return [1, *turn(f"u:{prompt}"), *turn(f"a:{completion}")]


def plainly_written(groups):
    return [(group, each) for group in groups for each in group.rollouts if "<" not in each.completion]


@pytest.mark.parametrize(
    ("architecture", "config"), [("llama", {}), ("qwen3", {"pad_token_id": 3}), ("gemma3_text", {}), ("gpt2", {})]
)
def test_a_sequence_classifier_scores_at_its_last_token_that_is_not_padding(
    build_method, tmp_path, architecture, config
):
    folder = write_reward_model(tmp_path / "judge", architecture, **config)
    body = load_model(write_model(tmp_path / "twin", architecture))[0].model
    head = mx.load(str(folder / "model.safetensors"))["score.weight"][0]
    changes = {"method.reward_model": str(folder), "method.reward_model_weight": 0.5}
    pairs = plainly_written(build_method("ppo", changes).step(Control()).groups)
    assert len(pairs) > 2
    for group, rollout in pairs:
        hidden = body(mx.array([conversation(group.prompt, rollout.completion)]), None)[0, -1 - len(config)]
        assert rollout.rewards["reward_model"] == pytest.approx(float(hidden @ head), abs=1e-3)
        assert rollout.reward == pytest.approx(rollout.rewards["vowels"] + 0.5 * rollout.rewards["reward_model"])


def test_a_model_that_gives_no_single_score_is_refused(build_method, tmp_path, chat_model):
    with pytest.raises(InputError, match=r"method\.reward_model: .* has no `score` head"):
        build_method("ppo", {"method.reward_model": str(chat_model)})
    with pytest.raises(InputError, match="must be one output"):
        build_method("ppo", {"method.reward_model": str(write_reward_model(tmp_path / "judge", outputs=2))})


@pytest.mark.parametrize(("name", "key"), [("dpo", "ref_model"), ("gkd", "teacher_model"), ("ppo", "reward_model")])
def test_a_mistake_names_its_own_setting(build_method, tmp_path, chat_model, name, key):
    with pytest.raises(InputError, match=rf"^method\.{key}: .* does not exist"):
        build_method(name, {f"method.{key}": str(tmp_path / "nothing")})
    with pytest.raises(InputError, match=rf"^method\.{key}: .*method\.{key}_type = 'nonsense'"):
        build_method(name, {f"method.{key}": str(chat_model), f"method.{key}_type": "nonsense"})


def test_a_type_overrides_the_config(build_method, tmp_path):
    teacher = rewritten(write_teacher(tmp_path / "renamed"), model_type="my_qwen")
    trainer = build_method("gkd", {"method.teacher_model": str(teacher), "method.teacher_model_type": "qwen3"})
    assert trainer.evaluate(Control()) == build_method("gkd").evaluate(Control())


def test_vocabularies_may_differ_by_padding_only(build_method, tmp_path):
    def padded(weights):
        tables = ("lm_head.weight", "model.embed_tokens.weight")
        return weights | {name: mx.concatenate([weights[name], mx.ones((7, 64))]) for name in tables}

    teacher = rewritten(write_teacher(tmp_path / "wider"), padded, vocab_size=len(VOCABULARY) + 7)
    wider = build_method("gkd", {"method.teacher_model": str(teacher)}).evaluate(Control())
    assert wider == pytest.approx(build_method("gkd").evaluate(Control()))
    student = build_method("gkd", {"method.lmbda": 1.0, "train.batch_size": 8}, model=teacher)
    assert max(max(group.rollouts[0].token_ids) for group in student.step(Control()).groups) < len(VOCABULARY)

    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": VOCABULARY["b"], "b": VOCABULARY["a"]}
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"method\.teacher_model: .*different vocabularies \(2 tokens differ"):
        build_method("gkd", {"method.teacher_model": str(teacher)})


@pytest.mark.slow
@pytest.mark.parametrize(("user", "rank", "steps"), [("ppo", 4, 12), ("grpo", 0, 30)])
def test_reward_trains_a_model_that_the_sampling_methods_learn_from(tiller, tmp_path, chat_model, user, rank, steps):
    changes = {"train.steps": 12, "train.learning_rate": 3e-3, "train.eval_every": 0, "lora.rank": rank}
    tiller("run", write_method_project(tmp_path / "first", chat_model, "reward", changes), "--dir", tmp_path / "judge")
    tiller("export", tmp_path / "judge", "--to", tmp_path / "exported")
    changes |= {"method.name": user, "rewards": [], "curriculum": None, "lora.rank": 4, "train.eval_samples": 8}
    changes["train.steps"] = steps
    toml, run = write_project(tmp_path / "second", chat_model, changes), tmp_path / "run"
    tiller(
        "run", toml, "--dir", tmp_path / "direct", set=[f"method.reward_model={tmp_path / 'judge'}", "train.steps=1"]
    )
    tiller("run", toml, "--dir", run, set=[f"method.reward_model={tmp_path / 'exported'}"])
    before, after = (tiller.json("eval", run, "--step", step)[0]["rewards"]["reward_model"] for step in (0, steps))
    assert tiller.json("eval", tmp_path / "direct", "--step", 0)[0]["reward"] == pytest.approx(before, abs=1e-5)
    best_taught = tiller.json("eval", tmp_path / "judge")[0]["chosen_reward"]
    assert after - before > (best_taught - before) / 2 > 0
