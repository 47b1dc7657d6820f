import mlx.core as mx
import numpy as np
import pytest

from engine.sampling.decoding import draw_tokens
from sessions.store.session import Session
from tests.builders.text import write_project

LOGITS = np.array([2.0, -1.0, 0.5, 1.7, 0.0, -3.0, 1.0, 0.2])


# What the warpers of transformers, which TRL 1.20 samples with, keep at temperature 0.8.
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "kept"),
    [
        (3, 1, 0, [0, 3, 6]),
        (0, 0.8, 0, [0, 3, 6]),
        (0, 0.3, 0, [0]),
        (0, 1, 0.15, [0, 2, 3, 6]),
        (4, 0.8, 0, [0, 3, 6]),
        (5, 0.95, 0.3, [0, 3]),
        (99, 1, 0, range(8)),
    ],
)
def test_filters_change_what_is_drawn_but_not_its_log_probability(top_k, top_p, min_p, kept):
    draws, weights = mx.array(np.random.default_rng(0).random((20_000, 2), np.float32)), np.exp(LOGITS / 0.8)
    tokens, logprobs, _ = map(
        np.array, draw_tokens(mx.array([LOGITS.tolist()] * 20_000), 0.8, draws, top_k, top_p, min_p)
    )
    assert set(tokens) == set(kept)
    np.testing.assert_allclose(
        np.bincount(tokens)[list(kept)] / 20_000, weights[kept] / weights[kept].sum(), atol=0.012
    )
    np.testing.assert_allclose(logprobs, np.log(weights / weights.sum())[tokens], atol=1e-5)


def test_the_first_ratio_is_1_under_filters(tiller, tmp_path, chat_model):
    """Taken against the filtered distribution, it would be about 3 in 49, and every token would be clipped."""
    changes = {"method.top_k": 3, "method.temperature": 0.7, "method.num_iterations": 2, "train.learning_rate": 1e-9}
    tiller("run", write_project(tmp_path, chat_model, changes | {"train.steps": 1}), "--dir", tmp_path / "run")
    assert tiller.json("metrics", tmp_path / "run")[0]["clipped_fraction"] == 0
    assert max(max(each.logprobs) for group in Session(tmp_path / "run").groups(1) for each in group.rollouts) < -1.5


def test_a_stop_text_ends_a_completion_and_stays_in_it(tiller, tmp_path, chat_model):
    changes = {"train.steps": 1, "method.max_completion_length": 12}
    tiller("run", toml := write_project(tmp_path, chat_model, changes), "--name", "free")
    free = [row["completion"] for row in tiller.json("rollouts", "free")]
    stop = next(text[i : i + 2] for text in free for i in range(2, 6) if text[i : i + 2].isalpha() and len(text) > 8)
    tiller("run", toml, "--name", "stopped", set=[f'method.stop=["{stop}"]'])
    for text, row in zip(free, tiller.json("rollouts", "stopped"), strict=True):
        assert row["completion"] == "".join(text.partition(stop)[:2])
        assert stop not in text or row["finish"] == "stop"
