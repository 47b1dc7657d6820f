"""Each check that a model gets as it loads, against a planted fault, in every precision."""

from dataclasses import asdict

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models import cache, llama

from engine.core.errors import InputError
from engine.core.events import Notice
from engine.host.device import float32_tolerance
from engine.models import probe
from engine.models.load import load_policy
from engine.models.passes import projections
from engine.models.passes.shared_cache import SharedCache
from engine.models.text import backend as text_backend
from engine.models.vision import passes as vision_passes
from tests.builders.marks import slow_after
from tests.builders.text import Recorder, bare_settings, write_model_in, write_project
from tests.builders.vision import write_vision_model

pytestmark = pytest.mark.parametrize("precision", slow_after(1, ["float32", "bfloat16", "4-bit"]))


def loaded(changes, with_images=False):
    control = Recorder()
    policy = load_policy(bare_settings(changes), control, with_images)
    return policy, " ".join(notice.text for notice in control.of(Notice))


def shift_positions(monkeypatch):
    spread = text_backend.spread

    def shifted(*given, **named):
        layers = spread(*given, **named)
        for layer in layers:
            layer.offset = layer.offset + 1
        return layers

    monkeypatch.setattr(text_backend, "spread", shifted)


def shift_image_positions(monkeypatch):
    joined = vision_passes.joined_positions
    monkeypatch.setattr(vision_passes, "joined_positions", lambda of_rows: joined(of_rows) + 2)


def multiply_in_tf32(monkeypatch):
    """Ten bits of each operand are kept. As on an M5, that is done only for products of several rows at once."""

    def rounded(array):
        coarse = (mx.stop_gradient(array).view(mx.uint32) & 0xFFFFE000).view(mx.float32)
        return array + mx.stop_gradient(coarse - array)

    def product(layer, x):
        is_coarse = x.dtype == mx.float32 and x.size // x.shape[-1] > 12
        return rounded(x) @ rounded(layer.weight.astype(mx.float32)).T if is_coarse else x @ layer.weight.T

    monkeypatch.setattr(nn.Linear, "__call__", product)


def test_a_position_that_is_off_by_one_is_caught(tmp_path, monkeypatch, precision):
    changes = write_model_in(precision, tmp_path)
    assert loaded(changes)[0].fast_paths.prompt_sharing
    shift_positions(monkeypatch)
    policy, said = loaded(changes)
    assert not policy.fast_paths.prompt_sharing
    assert "plain path" in said
    assert "Do not trust" not in said


@pytest.mark.slow
def test_wrong_image_positions_are_caught(tmp_path, monkeypatch, precision):
    changes = write_model_in(precision, tmp_path, "qwen2_5_vl", write_vision_model)
    assert loaded(changes, with_images=True)[0].fast_paths.prompt_sharing
    shift_image_positions(monkeypatch)
    assert "its log-probabilities moved" in loaded(changes, with_images=True)[1]


def lose_the_common_prefix(monkeypatch):
    read = probe.read_common_prefix
    monkeypatch.setattr(probe, "read_common_prefix", lambda network, tokens: read(network, tokens[::-1]))


def attend_to_other_values(monkeypatch):
    fetch = SharedCache.update_and_fetch
    monkeypatch.setattr(SharedCache, "update_and_fetch", lambda own, keys, values: fetch(own, keys, 0.8 * values))


def lose_rows_that_leave(monkeypatch):
    extract = cache.BatchKVCache.extract
    monkeypatch.setattr(cache.BatchKVCache, "extract", lambda own, row: extract(own, 0))


def forget_the_adapters(monkeypatch):
    """A new adapter adds nothing, so this shows only if the probe gives it something to add."""
    usual = projections._Group._adapters

    def emptied(group, dtype):
        adapters = usual(group, dtype)
        return adapters._replace(firsts_IR=0 * adapters.firsts_IR)

    monkeypatch.setattr(projections._Group, "_adapters", emptied)


@pytest.mark.parametrize(
    ("plant", "lost"),
    [
        (lose_the_common_prefix, {"common_prefix"}),
        (attend_to_other_values, {"shared_cache"}),
        (lose_rows_that_leave, {"shared_cache", "refilling"}),
        (forget_the_adapters, {"fused_projections"}),
    ],
)
def test_a_fault_costs_only_the_paths_that_it_is_on(tmp_path, monkeypatch, precision, plant, lost):
    plant(monkeypatch)
    policy, said = loaded(write_model_in(precision, tmp_path))
    assert {name for name, is_on in asdict(policy.fast_paths).items() if not is_on} - {"packing", "cpu_math"} == lost
    assert not said


def test_a_cache_that_misleads_the_plain_path_too_is_named(tmp_path, monkeypatch, precision):
    changes, update = write_model_in(precision, tmp_path), cache.KVCache.update_and_fetch
    shift_positions(monkeypatch)
    monkeypatch.setattr(cache.KVCache, "update_and_fetch", lambda own, keys, values: update(own, keys, 0.8 * values))
    assert "Do not trust this model's samples" in loaded(changes)[1]


def test_an_output_layer_that_does_not_give_the_models_logits_is_not_used(tmp_path, monkeypatch, precision):
    changes, call = write_model_in(precision, tmp_path), llama.Model.__call__
    assert loaded(changes)[0].backend.output_head.path == ("lm_head",)
    monkeypatch.setattr(llama.Model, "__call__", lambda *given, **named: call(*given, **named) + 0.02)
    assert loaded(changes)[0].backend.output_head.path == ()


def test_tf32_does_not_send_a_sound_model_to_the_plain_path(tmp_path, monkeypatch, precision):
    changes, call = write_model_in(precision, tmp_path), llama.Model.__call__
    # Logits as large as a trained model's, so that the error is as large too.
    monkeypatch.setattr(llama.Model, "__call__", lambda *given, **named: 12 * call(*given, **named))
    assert float32_tolerance(1e-3) == 1e-3
    multiply_in_tf32(monkeypatch)
    assert float32_tolerance(1e-3) > 4e-3
    assert loaded(changes)[0].fast_paths.prompt_sharing
    shift_positions(monkeypatch)
    assert not loaded(changes)[0].fast_paths.prompt_sharing


def test_a_kernel_without_a_gradient_is_refused_by_its_cause(tiller, tmp_path, monkeypatch, precision):
    kernel, call = mx.custom_function(lambda x: x), llama.MLP.__call__

    @kernel.vjp
    def _(*_):
        raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")

    changes = write_model_in(precision, tmp_path / "model")
    monkeypatch.setattr(llama.MLP, "__call__", lambda layer, x: kernel(call(layer, x)))
    with pytest.raises(InputError, match=r"mlx_lm.models.llama cannot be trained.*kernel that has no gradient"):
        loaded(changes)
    assert "no gradient" in tiller("run", write_project(tmp_path, "", changes), status=2).stderr
