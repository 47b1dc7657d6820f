from benchmarks.speed.operations import PEER, TILLER, token_counts
from engine.core.control import Control
from engine.models.load import load_policy
from engine.settings.loading import changed
from tests.builders.text import SMALL, bare_settings, write_model_in


def test_a_token_takes_at_most_four_fifths_of_the_operations_of_mlx_lms(tmp_path, monkeypatch):
    monkeypatch.setitem(SMALL, "num_hidden_layers", 6)  # What sampling adds to a token does not grow with the depth.
    monkeypatch.setitem(SMALL, "head_dim", 64)
    settings = bare_settings(write_model_in("bfloat16", tmp_path) | {"lora.rank": 4})
    policy = load_policy(settings, Control())
    counts = token_counts(policy)
    assert all(ours <= 0.8 * theirs for ours, theirs in zip(counts[TILLER], counts[PEER], strict=True)), counts
    policy.configure(changed(settings, {"train.fast_paths": ["prompt_sharing"]}))
    assert token_counts(policy)[TILLER].kernels >= counts[PEER].kernels
