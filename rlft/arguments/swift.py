"""What happens to the ms-swift flags that a job does not declare. A declared option always wins over these tables.

An entry is a flag, or `flag=value` for one value of it, and `*` matches any text. The first table to match decides.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

# Values that ask for what rlft does anyway.
NEUTRAL = """
    use_hf=true truncation_strategy=delete lora_dropout=0 lora_bias=none init_weights=true use_dora=false
    freeze_parameters_ratio=0 freeze_llm=false tuner_backend=peft task_type=causal_lm optim=adamw_torch*
    repetition_penalty=1 min_p=0 num_beams=1 loss_scale=last_round sequence_parallel_size=1 packing=false
    streaming=false use_gym_env=false max_turns=1 router_aux_loss_coef=0 use_galore=false
    lisa_activated_layers=0 enable_dft_loss=false sdar_loss_coef=0 disable_auto_column_mapping=false
    push_to_hub=false vllm_pipeline_parallel_size=1 vllm_data_parallel_size=1 vllm_enable_expert_parallel=false
    safe_serialization=true logging_first_step=true create_checkpoint_symlink=true eval_use_evalscope=false
    swanlab_mode=cloud train_dataloader_shuffle=true early_stop_interval=0 bnb_4bit_use_double_quant=true
    resume_only_model=false ignore_data_skip=false
    reward_model_plugin=default seq_kd=false offload_teacher_model=false lmdeploy_tp=1
    use_cpu=false use_ray=false use_swift_lora=false load_data_args=false logprobs=false
    label_smoothing*=0 average_tokens_across_devices=true auto_find_batch_size=false full_determinism=false
    group_by_length=false sortish_sampler=false train_sampling_strategy=random predict_with_generate=false
    bf16_full_eval=false fp16_full_eval=false num_labels=1 download_mode=reuse_dataset_if_exists
    decision_*=0 decision_*=false lmdeploy_quant_policy=0 to_*=false test_convert_precision=false
    save_missing_weights=false logging_strategy=steps desirable_weight=1 undesirable_weight=1
"""

# Flags that leave the update as it is, or where rlft differs on purpose. Each gets a notice.
IGNORED = {
    "rows are read as they are needed, without workers or a cache of their own": """
        dataloader_* dataset_num_proc load_from_cache_file lazy_tokenize""",
    "plugins are loaded by `rlft rlhf`, which runs the rewards and the turns": "external_plugins",
    "every column reaches the rewards": "remove_unused_columns vllm_server_pass_dataset",
    "the hub is Hugging Face, with its key in HF_TOKEN": "use_hf hub_token check_model",
    "the model's own config and chat template are used": """
        model_type ref_model_type reward_model_type teacher_model_type template_backend""",
    "the teacher stays beside the student, in the same layout": "teacher_deepspeed offload_teacher_model",
    "an overlong prompt is dropped and counted, not cut": "truncation_strategy",
    "dropout is always off, so that sampling and training see one policy": "lora_dropout",
    "only sampled tokens are trained": "loss_scale=default",
    "evaluation samples in batches of its own": "per_device_eval_batch_size val_dataset_shuffle",
    "rlft picks its own kernels and memory layout": """
        attn_impl attn_implementation experts_impl gradient_checkpointing_kwargs use_logits_to_keep padding_side
        torch_compile torch_compile_* gc_collect_after_offload torch_empty_cache_steps liger_kernel_config use_cache""",
    "precision follows --torch_dtype": "bf16 fp16 tf32 lora_dtype bnb_4bit_compute_dtype bnb_4bit_quant_storage",
    "weights always reach the engine in bounded buckets": """
        move_model_batches enable_flattened_weight_sync vllm_server_group_port""",
    "the engine runs in each training process, or wherever `rlft deploy` was started": """
        num_infer_workers vllm_device lmdeploy_device""",
    "a server holds one copy of the model; for more, start more servers and name them all to the trainer": """
        vllm_data_parallel_size data_parallel_size""",
    "`rlft infer` always samples with the embedded engine, and prints whole replies": "infer_backend stream",
    "an adapter is applied as it is loaded; `rlft export` writes merged weights": "merge_lora",
    "rlft sets the engine up itself": """
        vllm_use_async_engine vllm_disable_custom_all_reduce vllm_disable_cascade_attn""",
    "rlft sets the process group up itself": """
        ddp_backend ddp_find_unused_parameters ds3_gather_for_generation zero_hpz_partition_size local_rank
        ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph accelerator_config fsdp_config""",
    "only text is trained": """
        freeze_vit freeze_aligner vit_lr aligner_lr vit_gradient_checkpointing max_pixels vllm_limit_mm_per_prompt
        vllm_mm_processor_cache_gb""",
    "the run folder always holds the same metrics and links": """
        log_entropy log_rollout_offpolicy_metrics logging_first_step logging_dir wandb_log_unique_prompts
        create_checkpoint_symlink""",
    "SwanLab takes its settings from its own SWANLAB_* variables": """
        swanlab_token swanlab_project swanlab_workspace swanlab_exp_name swanlab_notification_method swanlab_secret
        swanlab_webhook_url swanlab_*_email swanlab_smtp_* swanlab_email_language""",
    "rlft logs in its own way, every --logging_steps": """
        log_level log_level_replica log_on_each_node logging_strategy logging_nan_inf_filter disable_tqdm debug verbose
        log_interval include_num_input_tokens_seen skip_memory_metrics enable_channel_loss acc_strategy project
        trackio_* owned_by write_batch_size""",
    "held-out data is evaluated first, last and by --eval_strategy": """
        do_train do_eval do_predict eval_on_start eval_delay eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object batch_eval_metrics prediction_loss_only include_for_metrics label_names""",
    "`best` links to the highest held-out reward or the lowest held-out loss, and `last` to the final weights": """
        metric_for_best_model greater_is_better load_best_model_at_end""",
    "checkpoints have one layout, and a signal always saves one": """
        max_shard_size save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint
        use_flash_ckpt""",
    "a checkpoint always brings its base model and its prompt settings, and flags win over them": "load_args",
    "only PPO, which rlft lacks, reads that; the weight of a KL term is --beta": """
        kl_coef num_ppo_epochs whiten_rewards cliprange cliprange_value vf_coef gamma lam num_mini_batches
        local_rollout_forward_batch_size num_sample_generations missing_eos_penalty""",
    # The flags that would turn these features on are refused.
    "that only tunes a method or a feature that is not in use": """
        galore_* lisa_step_interval lora_ga_* fourier_* boft_* vera_* adapter_act adapter_length adalora_* llamapro_*
        reft_* chord_enable_phi_function chord_sft_per_device_train_batch_size rlsd_* sdar_gate_beta fipo_*
        real_tau teacher_tag_key cpo_alpha simpo_gamma discopop_tau
        packing_* stopping_strategy shuffle_buffer_size length_column_name
        is_binary_loss_scale generation_max_length generation_num_beams generation_config
        eval_dataset_args eval_limit eval_generation_config extra_eval_args
        hub_private_repo hub_strategy hub_always_push hub_revision commit_message quant_n_samples quant_batch_size
        group_size hqq_axis template_mode thread_count test_convert_dtype ray_exp_name reranker_use_activation
        sglang_* lmdeploy_vision_batch_size norm_bbox enable_npu_model_patch""",
    "the chat template decides how a reply's reasoning is marked": "add_non_thinking_prefix disable_ignore_empty_think",
    "this command has no use for that": """
        tuner_type train_type padding_free ddp_timeout ignore_args_error dataset val_dataset split_dataset_ratio
        dataset_shuffle data_seed columns strict max_batch_size max_logprobs seed vllm_gpu_memory_utilization
        vllm_tensor_parallel_size vllm_max_num_seqs vllm_max_model_len vllm_enforce_eager vllm_max_lora_rank
        vllm_enable_prefix_caching lmdeploy_session_len lmdeploy_cache_max_entry_count max_length response_length""",
}

# Flags that would change the result, and that rlft lacks. Each is an error, unless it is empty or neutral.
REFUSED = {
    "only `rlft rlhf` runs turns, also when a server samples them": """
        multi_turn_scheduler max_turns completion_length_limit_scope use_gym_env gym_env""",
    "turns follow from --tools or a --multi_turn_scheduler, in the model's own template, and are never rewritten": """
        multi_turn_func context_manager agent_template""",
    "a teacher is loaded beside the student, and its whole distribution is used": """
        teacher_model_server gkd_logits_topk seq_kd""",
    "RLSD and SDAR are not implemented; --teacher_kl_coef adds a teacher's signal": "advantage_reweight sdar_*",
    "CHORD's supervised term is not implemented": "chord_*",
    "a reward model scores with its first logit; for anything else write a reward function, or use `judge`": """
        reward_model_plugin reward_adapters reward_template""",
    "every sampled token has the same weight in the loss": "loss_scale enable_dft_loss",
    "the router gets no auxiliary loss": "router_aux_loss_coef",
    "sampling is shaped by temperature, top_p and top_k alone": """
        repetition_penalty min_p num_beams structured_outputs_regex""",
    "prompts are rendered by the model's own chat template": """
        template response_prefix new_special_tokens preserve_thinking""",
    "the model is loaded as its config describes it, on one device per process": """
        rope_scaling device_map max_memory model_kwargs task_type num_labels problem_type init_strategy
        local_repo_path max_model_len""",
    "either all weights are trained, or a plain LoRA adapter on --target_modules": """
        freeze_llm freeze_parameters* trainable_parameters* modules_to_save target_regex target_parameters lora_bias
        use_dora init_weights lorap_lr_ratio tuner_backend lisa_* use_swift_lora""",
    "the optimizer is AdamW, on one of the listed schedules": """
        optim optimizer optim_args optim_target_modules use_galore lr_scheduler_kwargs early_stop_interval""",
    "a sequence is never split over devices": "sequence_parallel_size deepspeed_autotp_size parallelism_config",
    "rows are packed by --padding_free, which leaves the batch as it is": "packing",
    "data comes from --dataset, ordered by --dataset_shuffle": """
        streaming interleave_prob cached_dataset cached_val_dataset custom_dataset_info custom_register_path
        disable_auto_column_mapping train_dataloader_shuffle train_sampling_strategy group_by_length sortish_sampler
        download_mode model_name model_author decision_* load_data_args""",
    "give vLLM's own argument in --vllm_engine_kwargs": """
        vllm_quantization vllm_enable_expert_parallel vllm_speculative_config vllm_reasoning_parser""",
    "an LMDeploy server uses one GPU; start one for each": "lmdeploy_tp",
    "a resumed run restores everything; to start from a checkpoint's weights, give it as --model or --adapters": """
        resume_only_model ignore_data_skip""",
    "set SWANLAB_MODE instead": "swanlab_mode",
    "results stay on this machine; upload them with `hf upload`": "push_to_hub hub_model_id",
    "that belongs to another --rlhf_type": "rpo_alpha desirable_weight undesirable_weight center_rewards_coefficient",
    "the loss has no such term": """
        label_smoothing* neftune_noise_alpha ld_alpha loss_weights mrl_dims average_tokens_across_devices""",
    "a run follows --num_train_epochs or --max_steps, with one batch size and no callbacks": """
        max_epochs auto_find_batch_size callbacks""",
    "evaluation gives the held-out loss or the rewards, in the precision of training": """
        predict_with_generate eval_metric eval_dataset eval_use_evalscope bf16_full_eval fp16_full_eval metric""",
    "write the number of rows after the dataset, as NAME#100": "val_dataset_sample",
    "download that revision, and give its folder": "ref_model_revision reward_model_revision",
    "each request says how it is sampled and what it returns": """
        temperature top_k top_p max_new_tokens stop_words logprobs top_logprobs result_path""",
    "this command builds no such engine": "vllm_engine_kwargs lmdeploy_quant_policy",
    "an export holds merged weights in transformers' format": """
        to_* mcore_model mcore_adapter test_convert_precision save_missing_weights""",
    "a GPU is used if there is one; to hide it, set CUDA_VISIBLE_DEVICES to nothing": "use_cpu",
    "processes are started by NPROC_PER_NODE or torchrun": "use_ray device_groups",
    "seeds are fixed, but a GPU's kernels may add in any order": "full_determinism",
}

# Names that earlier releases took, for options that rlft declares.
OLD_NAMES = {"ckpt_dir": "adapters", "response_length": "max_completion_length"}

# Values that earlier releases took, for options that rlft declares.
OLD_VALUES: dict[str, dict] = {
    "scale_rewards": {"true": "group", "false": "none"},
    "torch_dtype": {"auto": None},
    "fsdp": {"fsdp2": True},
    "resume_from_checkpoint": {"true": "auto", "false": None},
    "save_total_limit": {"-1": None, "0": None},
}


def current_value(name: str, value: Any) -> Any:
    return OLD_VALUES[name].get(_word(value), value) if name in OLD_VALUES else value


def sort_flags(flags: Mapping[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """Notices and refusals, one for each reason, and the flags that no table knows."""
    ignored, refused, unknown = defaultdict(list), defaultdict(list), []
    for name, value in flags.items():
        word = _word(value)
        if _lists(NEUTRAL, name, word):
            continue
        if reason := _reason(IGNORED, name, word):
            ignored[reason].append(f"--{name}")
        elif reason := _reason(REFUSED, name, word):
            if not is_empty(value):
                refused[reason].append(f"--{name}")
        else:
            unknown.append(name)
    notices = [f"Ignoring {', '.join(names)}: {reason}." for reason, names in ignored.items()]
    refusals = [f"rlft does not support {', '.join(names)}: {reason}." for reason, names in refused.items()]
    return notices, refusals, unknown


def is_empty(value: Any) -> bool:
    return _word(value) in ("none", "null", "", "[]", "()", "{}")


def _reason(table: Mapping[str, str], name: str, word: str) -> str | None:
    return next((reason for reason, entries in table.items() if _lists(entries, name, word)), None)


def _lists(entries: str, name: str, word: str) -> bool:
    return any(fnmatchcase(f"{name}={word}" if "=" in entry else name, entry) for entry in entries.split())


def _word(value: Any) -> str:
    """One spelling for `1`, `1.0` and "1.0", and for `True` and "true"."""
    with suppress(ValueError):
        return repr(float(str(value))).removesuffix(".0")
    return str(value).lower()
