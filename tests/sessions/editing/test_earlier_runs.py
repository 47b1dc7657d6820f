import numpy as np
import pytest

from tests.builders.responses import write_method_project
from tests.builders.text import trained_logits, write_project

TOKENS = [[1, 9, 4, 17, 30, 8]]


@pytest.mark.slow
def test_a_run_starts_from_a_session_which_may_then_go(tiller, tmp_path, chat_model):
    changes, sessions = {"train.learning_rate": 2e-2, "lora.rank": 2}, tmp_path / "home" / "sessions"
    tiller("run", write_method_project(tmp_path / "sft", chat_model, "sft", changes), "--name", "taught")
    taught = trained_logits(sessions / "taught", TOKENS)
    changes = {"model.adapter": "taught", "lora.rank": None, "train.learning_rate": 1e-7, "train.steps": 1}
    tiller("run", write_project(tmp_path / "grpo", chat_model, changes), "--name", "second")
    np.testing.assert_allclose(trained_logits(sessions / "second", TOKENS), taught, atol=1e-3)
    tiller("rm", "taught", "--yes")
    tiller("resume", "second", set=["train.steps=2"])
    for kind in ("adapter", "fused", "peft"):
        assert "learned nothing" not in tiller("export", "second", "--as", kind, "--to", tmp_path / kind).output
