"""Takes a preset through a run's whole life on a random model of its checkpoint's widths and precision.

`python -m benchmarks.rehearsal [--blas] [CHECKPOINT…]`. The hub's rows are replaced by local ones of the same columns.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.true_widths import CHECKPOINTS, shallow_sam, write_checkpoint
from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.link.messages import EditAnswered, Resume, StatusChanged, Step, Stop
from sessions.results.exporting import Request, export
from sessions.running.runner import Runner
from sessions.store.revisions import Edit
from sessions.store.session import RunState
from sessions.store.writer import create_session

PRESETS = {"Qwen2.5-1.5B": "gsm8k"} | dict.fromkeys(
    ("Qwen3.5-0.8B", "GLM-OCR", "DeepSeek-OCR", "Qwen2.5-VL-7B"), "latex-ocr"
)
# A random model earns nothing from the preset's rewards, and a tied group has no gradient.
_NOISE = "import zlib\n\n\ndef noise(response, ground_truth):\n    return zlib.crc32(response.encode()) / 2**32\n"


def rehearse(name: str, folder: Path) -> Metrics:
    """Trains a step, pauses, edits a reward, stops, resumes to the end, and exports both ways."""
    checkpoint, started = CHECKPOINTS[name], time.perf_counter()
    (folder / "noise.py").write_text(_NOISE)
    changes = {
        "model.name": str(write_checkpoint(checkpoint, folder / "model")),
        "model.dtype": checkpoint.dtype,
        "method.num_generations": 2,
        "method.max_completion_length": 4,
        "train.steps": 2,
        "train.batch_size": 1,
        "train.eval_every": 0,
        "rewards.noise.file": str(folder / "noise.py"),
    }
    session = create_session(load_settings(find_toml(PRESETS[name]), changes | _rows(name, folder)), folder / "run")
    runner = Runner(session, attended=True, first=Step())
    runner.start()
    _wait_for(runner, lambda event: isinstance(event, StatusChanged) and event.status.state is RunState.PAUSED)
    runner.send(Edit({"rewards.noise.weight": 2.0}))
    _wait_for(runner, lambda event: isinstance(event, EditAnswered) and event.accepted)
    runner.send(Stop())
    runner.wait()
    resumed = Runner(session, attended=False, first=Resume())
    resumed.start()
    resumed.wait()
    if resumed.error:
        raise resumed.error
    adapter = export(session, str(folder / "adapter"), Request(), Control())
    fused = export(session, str(folder / "fused"), Request("fused"), Control())
    steps = list(session.metrics.rows())
    return {
        "state": session.status().state.value,
        "reward_versions": [step["reward_version"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
        "adapter_difference": adapter["reload_difference"],
        **{key: fused[key] for key in ("change_from_start", "dtype", "update_kept", "reload_difference")},
        "seconds": round(time.perf_counter() - started),
    }


@contextmanager
def blas_products() -> Iterator[None]:
    """Linear layers multiply in float32, and round the result to their own type, as MLX's kernels do.

    MLX's CPU kernels for half precision and packed weights are 30 to 300 times slower than BLAS.
    """
    import mlx.core as mx  # After the engine, which loads the faster BLAS.
    from mlx import nn

    def product(layer: Any, x: mx.array) -> mx.array:
        weight, dtype = layer.weight, layer.get("scales", layer.weight).dtype
        if "scales" in layer:
            if vars(layer).get("packed") is not weight:  # Unpacking takes far longer than the product.
                scales, biases = (each.astype(mx.float32) for each in (layer.scales, layer.biases))
                vars(layer).update(
                    packed=weight, unpacked=mx.dequantize(weight, scales, biases, layer.group_size, layer.bits)
                )
            weight = layer.unpacked
        y: mx.array = (x.astype(mx.float32) @ weight.astype(mx.float32).T).astype(mx.result_type(x.dtype, dtype))
        return y + layer.bias if "bias" in layer else y

    with ExitStack() as stack:
        for kind in (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding):
            stack.enter_context(patch.object(kind, "as_linear" if hasattr(kind, "as_linear") else "__call__", product))
        yield


def _rows(name: str, folder: Path) -> dict[str, Any]:
    if PRESETS[name] == "latex-ocr":
        return {
            "data.source": "formulas",
            "data.split": "train[:2]",
            "data.eval_split": "test[:1]",
            "data.max_pixels": 160**2,
        }
    rows = [{"question": f"What is {n} + 2?", "answer": f"{n} + 2 = {n + 2}\n#### {n + 2}"} for n in range(2)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.source": str(folder / "rows.jsonl"), "data.subset": None}


def _wait_for(runner: Runner, is_awaited: Any) -> None:
    while not any(map(is_awaited, runner.events.collect())):
        if runner.wait(0.1) or runner.error:
            runner.send(Stop())
            raise runner.error or RuntimeError("The run ended early.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PRESETS), help=", ".join(PRESETS))
    parser.add_argument("--blas", action="store_true", help=blas_products.__doc__)
    arguments = parser.parse_args()
    for name in arguments.names:
        with (
            tempfile.TemporaryDirectory() as scratch,
            shallow_sam(),
            blas_products() if arguments.blas else nullcontext(),
        ):
            print(name, json.dumps(rehearse(name, Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
