"""Counts what a GPU pays for: `python -m benchmarks.speed.operations`.

The counts are of the nodes of MLX's graph, for one decoded token of the `text` workload and for its gradient pass, in
bfloat16. They follow from a model's depth and not from its width, so a narrow model with random weights stands in.

On a GPU the graph is counted as it is. On a CPU it is built as it would be for a GPU, and is never evaluated: Tiller
chooses as it does there, compiling is on, and each call of `mx.fast` is one node, with one more for its gradient.
Attention that is differentiated under an array mask is spelled out, as Metal has no kernel for that. A kernel's own
copies, which a graph does not show, are not counted.
"""

import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import engine  # noqa: F401 (loads the BLAS, before MLX)

# isort: split
import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler
from mlx_lm.tuner.trainer import default_loss

from benchmarks.speed import works
from benchmarks.speed.measuring import Trial
from benchmarks.speed.ours import settings_of
from benchmarks.speed.works import TILLER
from engine.core.control import Control
from engine.doctor.random_models import random_text_network, write_network
from engine.host import device
from engine.host.patching import Function, wrapped
from engine.models.load import model_folder, read_config
from engine.models.paths import PathChoice
from engine.models.policy import Policy
from engine.models.text.backend import TextBackend
from engine.sampling.decoding import Sample, decode
from engine.settings import Settings
from engine.settings.loading import changed
from engine.tokens.prompt import Prompt
from engine.training.step import LanguageTrainer

PEER = "mlx-lm"
_WORK = works.WORKS["text"]
# The heads keep a size for which Metal has its attention kernel.
_NARROW = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
_PROMPT, _TOKENS_BEFORE_COUNTING = [5, 6, 7] * 8, 3
_FUSED = ("rms_norm", "layer_norm", "rope", "scaled_dot_product_attention", "cross_entropy")
# They only mark where a gradient is given or stopped.
_MARKS = {"CustomTransforms", "StopGradient"}
# They give another view of their input's memory. A reshape that has to copy is among them, as a graph does not tell.
_VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unflatten"}


class Count(NamedTuple):
    """`kernels` are the operations that are more than a view."""

    operations: int
    kernels: int


def operation_counts() -> dict[str, dict[str, Count]]:
    """For "token" and for "gradient", the counts of Tiller and of mlx-lm."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = settings_of(Trial(_WORK, works.write_rows(_WORK, 1, folder), 1, "bfloat16"))
        settings = changed(settings, {"model.name": str(_narrowed(settings, folder / "model"))})
        with closing(LanguageTrainer(settings, Control())) as trainer:
            return {"token": token_counts(trainer.policy), "gradient": _gradient_counts(trainer)}


def token_counts(policy: Policy) -> dict[str, Count]:
    """Of a batch that is under way, sampling included."""
    sampling, rows = policy.settings.method.sampling, _WORK.generations
    assert sampling

    def ours() -> None:
        with _choosing_for_a_gpu(policy), policy.arithmetic():
            decode(policy, [Prompt(_PROMPT)], [Sample((row,)) for row in range(rows)], sampling)

    def theirs() -> None:
        generator = BatchGenerator(_peer_network(policy), sampler=make_sampler(sampling.temperature))
        with closing(generator):
            generator.insert([_PROMPT] * rows)
            for _ in range(sampling.max_length):
                generator.next()

    return {TILLER: _Counter().token(ours), PEER: _Counter().token(theirs)}


def _gradient_counts(trainer: LanguageTrainer) -> dict[str, Count]:
    """mlx-lm has no GRPO, so its pass is its trainer's own loss on a batch of as many rows."""

    def ours() -> None:
        with _choosing_for_a_gpu(trainer.policy):
            trainer.step(Control())

    def theirs() -> None:
        network, rows = _peer_network(trainer.policy).train(), _WORK.generations
        nn.value_and_grad(network, default_loss)(network, mx.array([_PROMPT] * rows), mx.array([[1, 9]] * rows))

    return {TILLER: _Counter().gradient(ours), PEER: _Counter().gradient(theirs)}


def _narrowed(settings: Settings, folder: Path) -> Path:
    source = model_folder(settings, Control(), with_weights=False)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    config = read_config(source, settings) | _NARROW | {"dtype": "bfloat16"}
    write_network(folder, random_text_network(config), config)
    return folder


def _peer_network(policy: Policy) -> nn.Module:
    """As mlx-lm loads it, with the same adapter in mlx-lm's own layers."""
    network, _ = TextBackend.load_network(policy.folder, policy.settings.model)
    TextBackend.make_trainable(network, policy.settings)
    mx.eval(network.eval().parameters())
    return network


@contextmanager
def _choosing_for_a_gpu(policy: Policy) -> Iterator[None]:
    with wrapped(device, "on_cpu", lambda _: False):
        policy.choose(PathChoice.of({"cpu_math": False}))
        yield


class _Counted(BaseException):
    """Ends the work, whose graph cannot be evaluated."""


class _Counter:
    """Lets work run as usual until the graph to be counted begins."""

    def __init__(self) -> None:
        self._stands_in, self._is_building, self._is_gradient = device.on_cpu(), False, False
        self._count: Count | None = None

    def token(self, work: Callable[[], None]) -> Count:
        """Both sides hand the device each token with one call."""
        submitted = 0

        def submit(usual: Function, *arrays: Any) -> None:
            nonlocal submitted
            if self._is_building:
                self._finish(arrays)
            usual(*arrays)
            if (submitted := submitted + 1) > _TOKENS_BEFORE_COUNTING:
                self._begin()

        with wrapped(mx, "async_eval", submit):
            return self._counting(work)

    def gradient(self, work: Callable[[], None]) -> Count:
        """Of the first backward pass, with its forward pass and its loss."""

        def differentiating(usual: Function, *given: Any, **named: Any) -> Function:
            def call(*inputs: Any, **options: Any) -> None:
                self._begin()
                self._finish(usual(*given, **named)(*inputs, **options))

            return call

        self._is_gradient = True
        with wrapped(mx, "value_and_grad", differentiating):
            return self._counting(work)

    def _counting(self, work: Callable[[], None]) -> Count:
        with ExitStack() as stack, suppress(_Counted):
            stack.callback(device.prepare_device)
            for name in _FUSED if self._stands_in else ():
                stack.enter_context(wrapped(mx.fast, name, self._fused))
            work()
        assert self._count, "the work ended before there was anything to count"
        return self._count

    def _begin(self) -> None:
        self._is_building = True
        mx.enable_compile()

    def _finish(self, outputs: Any) -> None:
        graph = io.StringIO()
        mx.export_to_dot(graph, *_arrays_in(outputs))
        names = [name for name in re.findall(r'label ="(.+?)", shape=rect', graph.getvalue()) if name not in _MARKS]
        self._count = Count(len(names), sum(name not in _VIEWS for name in names))
        raise _Counted

    def _fused(self, usual: Function, *given: Any, **named: Any) -> Any:
        if not self._is_building or (self._is_gradient and isinstance(named.get("mask"), mx.array)):
            return usual(*given, **named)
        named.pop("force_fused", None)  # A CPU would refuse it.
        output = usual(*given, **named)
        kernel: Any = mx.custom_function(lambda *inputs: _one_node([output], inputs)[0])
        kernel.vjp(_one_node_back)
        return kernel(*_arrays_in((given, named)))


def _one_node_back(inputs: Any, cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    return tuple(_one_node(_arrays_in(inputs), [cotangent, *_arrays_in(inputs)]))


def _one_node(like: list[mx.array], inputs: Any) -> list[mx.array]:
    """Arrays of those shapes, which one operation makes from the inputs."""
    blanks = [mx.broadcast_to(mx.array(0, each.dtype), each.shape) for each in like]
    mx.eval(blanks)
    outputs: Any = mx.depends(blanks, list(inputs))
    return list(outputs)


def _arrays_in(tree: Any) -> list[mx.array]:
    return [each for each in dict(tree_flatten(tree)).values() if isinstance(each, mx.array)]


if __name__ == "__main__":
    print(f"| graph | operations: {TILLER}, {PEER} | ratio | of which kernels | ratio |\n|---|---|---|---|---|")
    for graph, sides in operation_counts().items():
        cells = (f"{ours:,}, {theirs:,} | {ours / theirs:.2f}×" for ours, theirs in zip(*sides.values(), strict=True))
        print(f"| {graph} | {' | '.join(cells)} |")
