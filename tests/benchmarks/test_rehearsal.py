from dataclasses import replace

import pytest

from benchmarks.rehearsal import blas_products, rehearse
from benchmarks.true_widths import CHECKPOINTS

pytestmark = pytest.mark.slow


def test_a_preset_trains_pauses_takes_an_edit_resumes_and_exports_at_its_true_widths(tmp_path, monkeypatch):
    """But for its vocabulary, which would take minutes. The benchmark has all of it."""
    real = CHECKPOINTS["Qwen2.5-1.5B"]
    smaller = real.config | {"vocab_size": 8192, "num_hidden_layers": 2}
    monkeypatch.setitem(CHECKPOINTS, "Qwen2.5-1.5B", replace(real, config=smaller))
    with blas_products():
        report = rehearse("Qwen2.5-1.5B", tmp_path)
    assert (report["state"], report["reward_versions"]) == ("finished", [1, 2])
    assert min(report["grad_norms"]) > 0
    assert report["change_from_start"] > 0
    assert report["update_kept"] >= 0.9
