"""One step of a session's real model, with its memory measured beside the estimate of `tiller check`."""

import gc
import time
from contextlib import closing

import mlx.core as mx

from engine.checking.memory import longest_passes
from engine.checking.report import check
from engine.checking.rows import measure_rows
from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.data.dataset import load_dataset
from engine.host.device import peak_bytes_of
from engine.learners.batch import LossOutput
from engine.models.weights.precision import precision_name
from engine.settings import Settings
from engine.settings.sweeps import arms_of
from engine.tokens.micro_batch import MicroBatch
from engine.training.agreement import disagreements
from engine.training.gradients import accumulate
from engine.training.step import LanguageTrainer

# Of the estimate to the peak. Below the first, a run can run out of memory; above the second, it is only slower.
LEAST_RATIO, MOST_RATIO = 0.8, 1.3


def try_real_step(settings: Settings, control: Control, with_step: bool = True) -> Metrics:
    """The estimate is of the longest step that the settings allow, so that step's largest pass is run too."""
    settings = next((arm.settings for arm in arms_of(settings)), settings)
    if not settings.method.needs.model:
        raise InputError(f"{settings.method.name} has no model to try. `tiller check` takes a step of it.")
    memory = check(settings, control)["memory"]
    dataset = load_dataset(settings.pinned_data, control, settings.method)
    gc.collect()  # Arrays freed later would be taken off what the trainer holds.
    held_before = mx.get_active_memory()
    with closing(LanguageTrainer(settings, control)) as trainer:
        policy, metrics, started = trainer.policy, {}, time.perf_counter()
        mx.eval(trainer.state().arrays)
        resident = mx.get_active_memory() - held_before
        step_peak = peak_bytes_of(lambda: metrics.update(trainer.step(control).metrics)) if with_step else 0
        seconds = time.perf_counter() - started

        def loss(batch: MicroBatch) -> LossOutput:
            return LossOutput(policy.logprobs(batch).mean())

        rows = measure_rows(policy.chat, settings, dataset.train.examples, dataset.train.indices)
        batches = longest_passes(policy.budget, rows)
        with policy.arithmetic():
            pass_peak = peak_bytes_of(lambda: accumulate(policy, batches, loss, control))
        peak, precision = resident + max(step_peak, pass_peak), precision_name(policy.network)
    ratio, problems = memory["estimate"] / peak, [f"In that step, {each}." for each in disagreements(metrics)]
    if with_step and (metrics["loss"] is None or metrics["grad_norm"] is None):
        problems.append("The loss or the gradient was not finite.")
    if ratio < LEAST_RATIO:
        problems.append(f"The memory estimate is only {ratio:.2f} of the measured peak. Lower train.memory_budget_mb.")
    return {
        "model": settings.model.name,
        "method": settings.method.name,
        "precision": precision,
        "shares_prompts": policy.fast_paths.prompt_sharing,
        "packs_rows": policy.fast_paths.packing,
        "seconds": seconds,
        "loss": metrics.get("loss"),
        "grad_norm": metrics.get("grad_norm"),
        "logprob_gap": metrics.get("logprob_gap"),
        "estimated_bytes": memory["estimate"],
        "estimated_parts": memory["parts"],
        "resident_bytes": resident,
        "step_peak_bytes": resident + step_peak,
        "peak_bytes": peak,
        "ratio": ratio,
        "problems": problems,
    }
