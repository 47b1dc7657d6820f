"""The peers, each through its own training loop. They sample from the whole distribution, as Tiller does."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

from benchmarks.speed.measuring import Trial, measure
from benchmarks.speed.works import LEARNING_RATE, RANK, TEMPERATURE, by_place
from engine.host.device import on_cpu


@dataclass
class _Reporter:
    trial: Trial
    train_report_on_all_ranks = False

    def on_train_loss_report(self, info: dict[str, Any]) -> None:
        # Given responses are the same for every side, and are counted on Tiller's.
        completions = self.trial.work.batch_size * self.trial.work.generations
        self.trial.step_done(completions * info.get("train_average_generated_tokens", 0))


def _rows(trial: Trial) -> list[dict[str, Any]]:
    return [json.loads(line) for line in trial.rows.read_text().splitlines()]


def _loop(trial: Trial) -> dict[str, Any]:
    adapter = str(trial.rows.with_name("adapters.safetensors"))
    return {"batch_size": trial.work.batch_size, "iters": trial.steps, "steps_per_report": 1, "adapter_file": adapter}


def _sampling(trial: Trial) -> dict[str, Any]:
    sizes = {"group_size": trial.work.generations, "max_completion_length": trial.work.completion_tokens}
    return sizes | {"beta": trial.work.beta, "temperature": TEMPERATURE, "top_p": 1.0, "top_k": 0}


def _optimizer() -> Any:
    from mlx.optimizers import AdamW

    return AdamW(LEARNING_RATE)


def _in_precision(model: Any, trial: Trial) -> None:
    import mlx.core as mx

    model.set_dtype(getattr(mx, trial.dtype))
    mx.eval(model.parameters())


def _text_model(trial: Trial, trains: bool = True) -> tuple[Any, Any]:
    from mlx_lm import load
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, tokenizer = load(trial.work.model, lazy=True)[:2]
    _in_precision(model, trial)
    model.freeze()
    if trains:
        linear_to_lora_layers(model, len(model.layers), {"rank": RANK, "scale": 1.0, "dropout": 0.0})
    return model, tokenizer


def _without_splitting(processor: Any) -> None:
    for owner in (processor, getattr(processor, "image_processor", processor)):
        vars(owner)["do_image_splitting"] = False


def run_mlx_lm_lora(trial: Trial) -> None:
    import mlx.core as mx
    from mlx_lm_lora.trainer import datasets, dpo_trainer, grpo_trainer, sft_trainer

    if not mx.metal.is_available():  # Its SFT and DPO loops begin by asking Metal how much memory to wire.
        vars(mx).update(device_info=lambda: {"max_recommended_working_set_size": 0}, set_wired_limit=lambda _: 0)
    model, tokenizer = _text_model(trial)
    common = {"model": model, "optimizer": _optimizer(), "training_callback": _Reporter(trial)}
    if trial.work.method == "grpo":
        grpo_trainer.train_grpo(
            **common,
            ref_model=_text_model(trial, trains=False)[0] if trial.work.beta else None,
            tokenizer=tokenizer,
            train_dataset=datasets.CacheDataset(datasets.GRPODataset(_rows(trial), tokenizer)),
            reward_funcs=[by_place],
            args=grpo_trainer.GRPOTrainingArgs(**_loop(trial), **_sampling(trial)),
        )
    elif trial.work.method == "dpo":
        dpo_trainer.train_dpo(
            **common,
            ref_model=_text_model(trial, trains=False)[0],
            train_dataset=datasets.CacheDataset(datasets.DPODataset(_rows(trial), tokenizer)),
            args=dpo_trainer.DPOTrainingArgs(**_loop(trial)),
        )
    else:
        rows = datasets.CacheDataset(datasets.ChatDataset(_rows(trial), tokenizer, mask_prompt=True))
        sft_trainer.train_sft(**common, train_dataset=rows, args=sft_trainer.SFTTrainingArgs(**_loop(trial)))


def run_mlx_lm(trial: Trial) -> None:
    from mlx_lm.tuner.datasets import CacheDataset, ChatDataset
    from mlx_lm.tuner.trainer import TrainingArgs, train

    model, tokenizer = _text_model(trial)
    rows = CacheDataset(ChatDataset(_rows(trial), tokenizer, mask_prompt=True))
    reporter: Any = _Reporter(trial)
    train(model, _optimizer(), rows, args=TrainingArgs(**_loop(trial)), training_callback=reporter)


def run_mlx_vlm(trial: Trial) -> None:
    from mlx import nn
    from mlx_vlm.trainer.api import Trainer
    from mlx_vlm.trainer.peft.utils import get_peft_model
    from mlx_vlm.trainer.vlm.grpo.config import GRPOTrainConfig
    from mlx_vlm.utils import load

    model, processor = load(trial.work.model, lazy=True)
    _in_precision(model, trial)
    _without_splitting(processor)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    of_language = [name for name in layers if name.startswith("language_model") and "layers" in name]
    of_vision = [name for name in layers if not name.startswith("language_model") and trial.work.vision_lora]
    get_peft_model(model, of_language + of_vision, RANK, RANK, dropout=0.0)
    Trainer(
        model,
        GRPOTrainConfig(**_loop(trial), **_sampling(trial)),
        train_dataset=_rows(trial),
        processing_class=processor,
        optimizer=_optimizer(),
        reward_funcs=[by_place],
        training_callback=_Reporter(trial),
    ).train()


def _messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    if "image" in row:
        return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]}]
    return [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}]


def run_unsloth(trial: Trial, checkpointing: bool = False) -> None:
    from PIL import Image
    from unsloth_zoo.mlx.loader import FastMLXModel
    from unsloth_zoo.mlx.trainer import MLXGRPOConfig, MLXGRPOTrainer

    work, written = trial.work, list[int]()

    def reward(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        written.append(sum(map(len, completion_ids)))
        return by_place(prompts, completions)

    model, tokenizer = FastMLXModel.from_pretrained(work.model, dtype=trial.dtype, load_in_4bit=False)
    if work.has_images:
        _without_splitting(tokenizer)
    model = FastMLXModel.get_peft_model(
        model,
        r=RANK,
        lora_alpha=RANK,
        use_gradient_checkpointing=checkpointing,
        finetune_vision_layers=work.vision_lora,
    )
    rows = [
        {"prompt": _messages(row)} | ({"image": Image.open(row["image"])} if work.has_images else {})
        for row in _rows(trial)
    ]
    config = MLXGRPOConfig(
        output_dir=str(trial.rows.with_name("unsloth")),
        max_steps=trial.steps,
        per_device_train_batch_size=work.batch_size * work.generations,
        gradient_accumulation_steps=1,
        learning_rate=LEARNING_RATE,
        warmup_steps=0,
        num_generations=work.generations,
        max_completion_length=work.completion_tokens,
        temperature=TEMPERATURE,
        beta=work.beta,
        mask_truncated_completions=False,
        prefix_grouper=True,
        gradient_checkpointing=checkpointing,
        compile=not on_cpu(),  # On a CPU it builds kernels for minutes.
    )
    trainer = MLXGRPOTrainer(model, tokenizer, rows, args=config, reward_funcs=[reward])
    trainer.add_step_callback(lambda *_, **__: trial.step_done(written[-1]))
    trainer.train()


def run_inductive_mlxrl(trial: Trial) -> None:
    """Its command line decodes one completion at a time, so this calls its batched rollout."""
    from mlxrl.algo.grpo import GRPOAlgorithm
    from mlxrl.rollout.naive import SamplingConfig
    from mlxrl.rollout.optimized import generate_prefix_cached_group_rollouts
    from mlxrl.train.grpo import batch_from_rollouts, optimizer_step

    work, (model, tokenizer), optimizer = trial.work, _text_model(trial), _optimizer()
    sampling = SamplingConfig(work.completion_tokens, TEMPERATURE, top_p=1.0)
    common = {"pad_token_id": tokenizer.pad_token_id, "algorithm": GRPOAlgorithm()}
    for rows in batched(_rows(trial), work.batch_size):
        prompts = [
            tokenizer.apply_chat_template(_messages(row), tokenize=False, add_generation_prompt=True) for row in rows
        ]
        completions = generate_prefix_cached_group_rollouts(
            model,
            tokenizer,
            prompts,
            work.generations,
            sampling,
            use_chat_template=False,
            compile_decode_step=not on_cpu(),
            batch_groups=True,
        )
        rewards = by_place(prompts, completions)
        batch = batch_from_rollouts(
            model, completions, rewards, work.generations, **common, compute_reference=bool(work.beta)
        )
        # A group at a time, since all of `system` at once would not fit in a Mac's memory.
        optimizer_step(model, optimizer, batch, work.beta, **common, micro_batch_size=work.generations)
        trial.step_done(sum(len(each.completion_tokens) for each in completions))


PEERS: dict[str, Callable[[Trial], None]] = {
    "unsloth-zoo": run_unsloth,
    "unsloth-zoo with checkpointing": partial(run_unsloth, checkpointing=True),
    "inductive-mlxrl": run_inductive_mlxrl,
    "mlx-lm-lora": run_mlx_lm_lora,
    "mlx-lm": run_mlx_lm,
    "mlx-vlm": run_mlx_vlm,
}

if __name__ == "__main__":
    measure(PEERS)
