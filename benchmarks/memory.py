"""The estimate of `tiller check` beside a first step's peak: `python benchmarks/memory.py PRESET_OR_TOML…`."""

import argparse
import gc
from contextlib import closing

from engine.checking.report import check
from engine.device import peak_memory_bytes
from engine.settings.loading import load_settings
from engine.trainer import Control, build_trainer
from presets import find_toml, with_bundled_paths


def measure(source: str) -> tuple[float, float]:
    import mlx.core as mx  # After the engine, which loads the faster BLAS.

    settings = with_bundled_paths(load_settings(find_toml(source)))
    estimate = check(settings, Control())["memory"]["estimate"]
    gc.collect()
    mx.reset_peak_memory()
    with closing(build_trainer(settings, Control())) as trainer:
        trainer.step(Control())
    return estimate, peak_memory_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    print("| run | estimate | peak |\n|---|---|---|")
    for source in parser.parse_args().sources:
        print(f"| `{source}` | {' | '.join(f'{size / 1e9:.1f} GB' for size in measure(source))} |", flush=True)


if __name__ == "__main__":
    main()
