"""The settings of TRL 1.20, transformers' trainer and PEFT that Tiller names otherwise, or does not have."""

from fnmatch import fnmatchcase

# Tiller's setting, and anything that the reader has to know beyond its name.
TILLERS_NAMES = {
    **dict.fromkeys(("model_name_or_path", "base_model_name_or_path"), ("model.name", "")),
    "model_revision": ("model.revision", ""),
    **dict.fromkeys(("bf16", "fp16", "torch_dtype"), ("model.dtype", "")),
    **dict.fromkeys(
        ("load_in_4bit", "load_in_8bit", "quantization_config"), ("model.quantize", "Give the bits: 4 or 8.")
    ),
    **dict.fromkeys(("r", "lora_r"), ("lora.rank", "")),
    **dict.fromkeys(("use_peft", "peft_config"), ("lora.rank", "LoRA is on unless it is 0.")),
    "max_tool_calling_iterations": ("environment.max_turns", "Add one, for the turn that answers."),
    "environment_factory": ("environment.name", "Give its file in environment.file."),
    "lora_alpha": ("lora.alpha", ""),
    "use_rslora": ("lora.alpha", "Multiply it by the square root of the rank."),
    **dict.fromkeys(("lora_dropout", "disable_dropout"), ("lora.dropout", "")),
    **dict.fromkeys(("lora_target_modules", "exclude_modules"), ("lora.target_modules", "")),
    "layers_to_transform": ("lora.layers", "Give how many of the last blocks."),
    **dict.fromkeys(("dataset_name", "train_dataset"), ("data.source", "")),
    "dataset_config": ("data.subset", ""),
    "dataset_train_split": ("data.split", ""),
    "dataset_test_split": ("data.eval_split", ""),
    "eval_dataset": ("data.eval_source", ""),
    "formatting_func": ("data.map", ""),
    "dataset_text_field": ("data.columns.text", ""),
    "chat_template_kwargs": ("data.template_options", ""),
    **dict.fromkeys(("max_seq_length", "truncation_mode"), ("data.max_length", "A longer row is skipped, never cut.")),
    "max_steps": ("train.steps", ""),
    "num_train_epochs": ("train.epochs", ""),
    **dict.fromkeys(
        ("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size", "steps_per_generation"),
        ("train.batch_size", "It counts the prompts or rows of a whole step, and Tiller divides them into passes."),
    ),
    **dict.fromkeys(("auto_find_batch_size", "per_device_eval_batch_size"), ("train.memory_budget_mb", "")),
    "lr_scheduler_type": ("train.lr_schedule", ""),
    **dict.fromkeys(("lr_scheduler_kwargs", "min_lr", "min_lr_rate"), ("train.min_learning_rate", "")),
    "activation_checkpointing": ("train.gradient_checkpointing", ""),
    **dict.fromkeys(("save_steps", "save_strategy"), ("train.checkpoint_every", "")),
    "save_total_limit": ("train.keep_checkpoints", ""),
    **dict.fromkeys(("eval_steps", "eval_strategy", "do_eval", "eval_on_start"), ("train.eval_every", "")),
    "num_generations_eval": ("train.eval_samples", ""),
    "metric_for_best_model": ("train.success", "Name the reward that measures success."),
    **dict.fromkeys(
        ("log_completions", "num_completions_to_print"),
        ("train.report_groups_every", ""),
    ),
    **dict.fromkeys(("data_seed", "random_state"), ("seed", "")),
    "loss_type": ("method.name", "Each loss is a method: grpo, dapo, dr_grpo, cispo; dpo, cpo, simpo, orpo, kto."),
    "importance_sampling_level": ("method.name", "The sequence level is gspo."),
    "max_new_tokens": ("method.max_completion_length", ""),
    **dict.fromkeys(("stop_strings", "generation_kwargs", "eos_token"), ("method.stop", "")),
    **dict.fromkeys(
        ("completion_only_loss", "assistant_only_loss"), ("method.loss_scale", "By default only replies are trained.")
    ),
    "reward_weights": ("rewards.NAME.weight", ""),
    "reward_funcs": ("rewards.NAME.file", "Write a [[rewards]] table for each function."),
}
# By why Tiller has no such setting. A name that ends in `*` stands for all that begin so.
WITHOUT_A_SETTING = {
    "Use `tiller run --dir` or `--name`": "output_dir run_name",
    "Use `tiller resume`": "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
    "Use `tiller export`, which takes any kept step, and upload its folder": "push_to_hub hub_* load_best_model_at_end",
    "Every step is logged, and kept in the session": "logging_* log_* disable_tqdm include_* skip_memory_metrics debug",
    "Set it in the tracker's own environment variables": "project trackio_*",
    "The optimiser is always AdamW": "optim optim_*",
    "Sampling runs in MLX, with the weights that train": (
        "use_vllm vllm_* use_transformers_* transformers_* cache_implementation"
    ),
    "It is for PyTorch or CUDA, and is not needed": (
        "tf32 bf16_* fp16_* torch_* use_liger_kernel liger_* use_cache use_cpu accelerator_config parallelism_config "
        "dataloader_* ddp_* fsdp fsdp_* deepspeed ds3_* local_rank attn_implementation bnb_* use_bnb_* activation_* "
        "gradient_checkpointing_kwargs model_init_kwargs cast_lm_head_to_fp32 pad_* padding_free megatron_* "
        "average_tokens_across_devices ignore_bias_buffers full_determinism enable_jit_checkpoint runtime_config"
    ),
    "Tiller does that by itself": (
        "remove_unused_columns label_names length_column_name train_sampling_strategy shuffle_dataset dataset_* "
        "do_train do_predict eval_* batch_eval_metrics prediction_loss_only greater_is_better save_* precompute_* "
        "task_type lora_task_type peft_* auto_mapping inference_mode fan_in_fan_out layers_pattern"
    ),
    "Tiller does not have that feature": (
        "label_smoothing* neftune_noise_alpha router_aux_loss_coef repetition_penalty delta sapo_* vespo_* "
        "sync_ref_model ref_model_* top_entropy_quantile entropy_* use_adaptive_entropy "
        "off_policy_mask_threshold chat_template_path packing* loss_weights ld_alpha f_* use_weighting discopop_tau "
        "center_rewards_coefficient lora_* target_parameters modules_to_save use_dora use_qalora use_bdlora qalora_* "
        "bias init_lora_weights rank_pattern alpha_pattern trainable_token_indices alora_* layer_replication "
        "ensure_weight_tying loftq_config eva_config corda_config astra_config velora_config monteclora_config "
        "arrow_config kasa_config"
    ),
}


def advice_on(key: str) -> str | None:
    """None unless its last part is one of TRL's names."""
    name = key.rpartition(".")[2]
    if name in TILLERS_NAMES:
        ours, remark = TILLERS_NAMES[name]
        return f"that is TRL's name. Tiller's is {ours}. {remark}".strip()
    for reason, names in WITHOUT_A_SETTING.items():
        if any(fnmatchcase(name, pattern) for pattern in names.split()):
            return f"that is one of TRL's settings. {reason}. Remove it."
    return None
