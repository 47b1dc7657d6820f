import shutil

import mlx.core as mx
import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.ranks import Ranks
from engine.general.replay import tokens_in
from engine.host.home import home
from engine.learners.batch import Batch
from engine.training.gradients import Gradient
from engine.training.keeping import Keeper
from tests.builders.general import write_literate_model
from tests.builders.responses import rewritten
from tests.engine.general.test_check import disturbed, policy_of

CONTROL = Control()


def trained(trainer, steps):
    return [trainer.step(CONTROL).metrics for _ in range(steps)]


@pytest.mark.parametrize("method", ["sft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dpo", "grpo"))])
def test_a_run_with_replay_resumes_exactly_even_with_an_empty_cache(build_method, literate, method):
    changes = {"train.learning_rate": 0.01, "train.replay": 2, "train.batch_size": 4}
    changes |= {"rewards": [{"name": "vowels", "file": "rewards.py"}], "curriculum": None} if method == "grpo" else {}
    trainer = build_method(method, changes, model=literate)
    trained(trainer, 3)
    halfway, rest, end = trainer.state(), trained(trainer, 2), trainer.state()
    assert any(each.get("replay_kl", 0) > 0 for each in rest)
    shutil.rmtree(home() / "general")
    (resumed := build_method(method, changes, model=literate)).restore(halfway)
    assert trained(resumed, 2) == rest
    assert all(mx.array_equal(each, end.arrays[name]) for name, each in resumed.state().arrays.items())


@pytest.mark.slow
def test_replay_holds_a_model_near_its_base(build_method, tmp_path):
    # As sure of itself as a real model is. A random one spreads its probability over every token.
    sure = rewritten(
        write_literate_model(tmp_path / "m"), lambda all: all | {"lm_head.weight": 12 * all["lm_head.weight"]}
    )

    def drift(share):
        changes = {"train.learning_rate": 0.01, "train.general_check": True, "train.replay": share}
        trained(trainer := build_method("sft", changes, model=sure), 10)
        return trainer.evaluate(CONTROL)["general"]["kl"]

    assert drift(4) < 0.7 * drift(0)


def test_small_steps_save_up_and_spend_their_share(literate):
    keeper = Keeper(policy_of(literate, train={"replay": 0.1}))
    taken, updates = zip(*(keeper._replay.take(keeper._schedule, 30, CONTROL) for _ in range(36)), strict=True)
    assert [bool(each) for each in taken[:4]] == [False, False, False, True]
    assert updates[:4] == (0, 0, 0, 4)
    assert sum(tokens_in([[each] for each in due]) for due in taken) == pytest.approx(1080, abs=100)
    prompts = [each.prompt for due in taken for each in due]
    assert prompts[:16] == prompts[16:32]
    assert len(set(prompts)) == 32


def test_the_ranks_shares_add_up_to_one_processs_gradient(literate):
    policy = disturbed(policy_of(literate, train={"replay": 1}))
    rows, _ = Keeper(policy)._replay.take(Keeper(policy)._schedule, 100, CONTROL)

    def gradient(rank, size):
        control, total = Control(), Gradient()
        control.ranks = Ranks()
        control.ranks.rank, control.ranks.size = rank, size
        Keeper(policy).add_replay(total, Batch([], [], [[each] for each in rows]), None, control)
        return total.by_weight

    whole, first, second = gradient(0, 1), gradient(0, 2), gradient(1, 2)
    assert all(mx.allclose(first[name] + second[name], each, atol=1e-5) and each.any() for name, each in whole.items())


def test_replay_is_refused_where_it_cannot_work(build_method):
    with pytest.raises(InputError, match=r"train\.replay: what reward trains does not answer"):
        build_method("reward", {"train.replay": 0.1})
    with pytest.raises(InputError, match=r"train\.replay: The model's tokenizer or context"):
        build_method("sft", {"train.replay": 0.1})
