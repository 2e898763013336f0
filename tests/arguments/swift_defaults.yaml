# Every flag of ms-swift 4.6.0 with its value after the argument classes have run, under the commands that have it.
# grpo was given a per_device_train_batch_size of 8. A value that names or follows from the model or the data is null.
grpo gkd sft dpo kto rm:
  {acc_strategy: token, accelerator_config: null, adalora_beta1: 0.85, adalora_beta2: 0.85, adalora_deltaT: 1,
    adalora_init_r: 12, adalora_orth_reg_weight: 0.5, adalora_target_r: 8, adalora_tfinal: 0, adalora_tinit: 0,
    adam_beta1: 0.9, adam_beta2: 0.95, adam_epsilon: 1.0e-08, adapter_act: gelu, adapter_length: 128, add_version: true,
    aligner_lr: null, auto_find_batch_size: false, average_tokens_across_devices: true, batch_eval_metrics: false,
    bf16: false, bf16_full_eval: false, boft_block_num: 0, boft_block_size: 4, boft_dropout: 0.0, boft_n_butterfly_factor: 1,
    callbacks: [], check_model: null, create_checkpoint_symlink: false, dataloader_in_order: true, dataloader_multiprocessing_context: null,
    dataloader_num_workers: 1, dataloader_persistent_workers: true, dataloader_pin_memory: false, dataloader_prefetch_factor: 2,
    ddp_broadcast_buffers: null, ddp_bucket_cap_mb: null, ddp_find_unused_parameters: null, ddp_static_graph: null,
    debug: [], deepspeed: null, deepspeed_autotp_size: null, disable_tqdm: false, do_eval: false, do_predict: false,
    do_train: false, ds3_gather_for_generation: true, early_stop_interval: null, enable_channel_loss: false,
    enable_dft_loss: false, enable_jit_checkpoint: false, eval_accumulation_steps: null, eval_dataset: [],
    eval_dataset_args: null, eval_delay: 0, eval_do_concat_batches: true, eval_generation_config: null,
    eval_limit: null, eval_metric: null, eval_on_start: false, eval_steps: 500, eval_strategy: 'no', eval_use_evalscope: false,
    eval_use_gather_object: false, extra_eval_args: null, fourier_n_frequency: 2000, fourier_scaling: 300.0,
    fp16: true, fp16_full_eval: false, freeze_aligner: true, freeze_llm: false, freeze_parameters: [], freeze_parameters_ratio: 0.0,
    freeze_parameters_regex: null, freeze_vit: true, fsdp: [], fsdp_config: null, full_determinism: false,
    galore_cos_threshold: 0.4, galore_gamma_proj: 2, galore_optim_per_parameter: false, galore_proj_bits: 4,
    galore_proj_group_size: 256, galore_proj_quant: false, galore_proj_type: std, galore_quantization: false,
    galore_queue_size: 5, galore_rank: 128, galore_scale: 1.0, galore_target_modules: null, galore_update_proj_gap: 50,
    galore_with_embedding: false, generation_config: null, generation_max_length: null, generation_num_beams: null,
    gradient_checkpointing: true, gradient_checkpointing_kwargs: null, group_by_length: false, hub_always_push: false,
    hub_private_repo: null, hub_revision: null, hub_strategy: every_save, ignore_data_skip: false, include_for_metrics: [],
    include_num_input_tokens_seen: 'no', init_weights: true, label_names: null, label_smoothing_factor: 0.0,
    length_column_name: length, liger_kernel_config: null, lisa_activated_layers: 0, lisa_step_interval: 20,
    llamapro_num_groups: null, llamapro_num_new_blocks: 4, load_args: false, load_best_model_at_end: false,
    local_rank: -1, log_level: passive, log_level_replica: warning, log_on_each_node: true, logging_dir: null,
    logging_first_step: true, logging_nan_inf_filter: true, logging_steps: 5, logging_strategy: steps, lora_alpha: 32.0,
    lora_bias: none, lora_dropout: 0.05, lora_dtype: null, lora_ga_batch_size: 2, lora_ga_direction: ArB2r,
    lora_ga_iters: 2, lora_ga_max_length: 1024, lora_ga_scale: stable, lora_ga_stable_gamma: 16, lora_rank: 8,
    lorap_lr_ratio: null, lr_scheduler_kwargs: null, lr_scheduler_type: cosine, max_epochs: null, max_grad_norm: 1.0,
    max_steps: -1, modules_to_save: [], mrl_dims: null, neftune_noise_alpha: null, num_train_epochs: 3.0,
    optim: adamw_torch_fused, optim_args: null, optim_target_modules: null, optimizer: null, parallelism_config: null,
    per_device_eval_batch_size: 1, predict_with_generate: false, prediction_loss_only: false, project: huggingface,
    reft_args: null, reft_intervention_type: LoreftIntervention, reft_layer_key: null, reft_layers: null,
    reft_rank: 4, remove_unused_columns: false, report_to: [tensorboard], restore_callback_states_from_checkpoint: false,
    resume_from_checkpoint: null, resume_only_model: false, router_aux_loss_coef: 0.0, run_name: null, save_on_each_node: false,
    save_only_model: false, save_steps: 500, save_strategy: steps, save_total_limit: null, skip_memory_metrics: true,
    sortish_sampler: false, swanlab_email_language: zh, swanlab_exp_name: null, swanlab_mode: cloud, swanlab_notification_method: null,
    swanlab_project: ms-swift, swanlab_receiver_email: null, swanlab_secret: null, swanlab_sender_email: null,
    swanlab_smtp_port: null, swanlab_smtp_server: null, swanlab_token: null, swanlab_webhook_url: null,
    swanlab_workspace: null, target_modules: [all-linear], target_parameters: null, target_regex: null,
    tf32: null, torch_compile: false, torch_compile_backend: null, torch_compile_mode: null, torch_empty_cache_steps: null,
    trackio_bucket_id: null, trackio_space_id: null, trackio_static_space_id: null, train_dataloader_shuffle: true,
    train_sampling_strategy: random, trainable_parameters: [], trainable_parameters_regex: null, use_cache: false,
    use_cpu: null, use_dora: false, use_flash_ckpt: false, use_galore: false, use_liger_kernel: false, use_logits_to_keep: null,
    use_rslora: false, vera_d_initial: 0.1, vera_dropout: 0.0, vera_projection_prng_key: 0, vera_rank: 256,
    vit_gradient_checkpointing: true, vit_lr: null, warmup_ratio: 0.0, warmup_steps: 0, weight_decay: 0.1,
    zero_hpz_partition_size: null}
infer deploy export grpo gkd sft dpo kto rm:
  {adapters: [], add_non_thinking_prefix: true, agent_template: null, attn_impl: null, bnb_4bit_compute_dtype: null,
    bnb_4bit_quant_storage: null, bnb_4bit_quant_type: nf4, bnb_4bit_use_double_quant: true, cached_dataset: [],
    cached_val_dataset: [], columns: {}, custom_dataset_info: [], custom_register_path: [], data_seed: 42,
    dataset: null, dataset_num_proc: 1, dataset_shuffle: true, ddp_backend: null, ddp_timeout: 18000000,
    decision_drop_instructions: 0.0, decision_shuffle_fields: false, decision_state_as_text: 0.0, decision_subsample_options: 0,
    device_groups: null, device_map: null, disable_auto_column_mapping: false, disable_ignore_empty_think: false,
    download_mode: reuse_dataset_if_exists, enable_npu_model_patch: true, enable_thinking: null, experts_impl: null,
    external_plugins: [], hqq_axis: null, hub_token: null, ignore_args_error: false, init_strategy: null,
    interleave_prob: null, is_binary_loss_scale: null, lazy_tokenize: false, load_data_args: false, load_from_cache_file: false,
    local_repo_path: null, logprobs: false, max_length: null, max_memory: {}, max_model_len: null, max_pixels: null,
    max_shard_size: 5GB, model: null, model_author: null, model_kwargs: {}, model_name: null, model_revision: null,
    model_type: null, new_special_tokens: [], norm_bbox: null, num_beams: 1, packing: false, packing_length: null,
    packing_num_proc: 1, packing_strategy: binpack, padding_free: false, preserve_thinking: null, problem_type: null,
    quant_bits: null, quant_method: null, ray_exp_name: null, response_prefix: null, rope_scaling: null,
    safe_serialization: true, seed: 42, sequence_parallel_size: 1, shuffle_buffer_size: 1000, split_dataset_ratio: 0.0,
    stop_words: [], stopping_strategy: first_exhausted, streaming: false, strict: false, structured_outputs_regex: null,
    system: null, template: null, template_backend: swift, top_logprobs: null, torch_dtype: null, tuner_backend: peft,
    tuner_type: null, use_chat_template: true, use_hf: null, use_ray: false, use_swift_lora: false, val_dataset: [],
    val_dataset_shuffle: false}
grpo gkd dpo kto rm:
  {advantage_estimator: grpo, advantage_reweight: null, async_generate: false, center_rewards_coefficient: null,
    chord_enable_phi_function: false, chord_mu_decay_steps: null, chord_mu_peak: null, chord_mu_valley: null,
    chord_mu_warmup_steps: null, chord_sft_dataset: [], chord_sft_per_device_train_batch_size: null, cliprange: 0.2,
    cliprange_value: 0.2, completion_length_limit_scope: per_round, cosine_max_len_value_correct: 0.5, cosine_max_len_value_wrong: 0.0,
    cosine_min_len_value_correct: 1.0, cosine_min_len_value_wrong: -0.5, cpo_alpha: 1.0, delta: null, desirable_weight: 1.0,
    discopop_tau: 0.05, dynamic_sample: false, enable_flattened_weight_sync: true, epsilon: 0.2, epsilon_high: null,
    fipo_clip_high_only: true, fipo_clip_range: 0.2, fipo_decay_rate: 32.0, fipo_safety_threshold: 4.0,
    gamma: 1.0, gkd_logits_topk: null, gym_env: null, importance_sampling_level: token, kl_coef: 0.05, label_smoothing: 0,
    lam: 0.95, ld_alpha: null, lmbda: 0.5, local_rollout_forward_batch_size: 64, log_completions: false,
    log_entropy: false, log_rollout_offpolicy_metrics: false, loss_scale: last_round, loss_weights: null,
    max_completion_length: 512, max_new_tokens: 512, max_resample_times: 3, max_turns: null, min_p: 0.0,
    missing_eos_penalty: null, move_model_batches: null, multi_turn_scheduler: null, num_generations: 8,
    num_generations_eval: null, num_iterations: 1, num_mini_batches: 1, num_ppo_epochs: 4, num_sample_generations: 10,
    off_policy_sequence_mask_delta: null, offload_model: false, offload_optimizer: false, offload_teacher_model: false,
    overlong_filter: false, real_tau: 0.5, ref_adapters: [], ref_model: null, ref_model_mixup_alpha: 0.6,
    ref_model_revision: null, ref_model_sync_steps: 512, ref_model_type: null, repetition_max_penalty: -1.0,
    repetition_n_grams: 3, repetition_penalty: 1.0, response_length: 512, reward_adapters: [], reward_funcs: null,
    reward_model: null, reward_model_plugin: null, reward_model_revision: null, reward_model_type: null,
    reward_template: null, reward_weights: null, rlhf_type: null, rlsd_lambda: 0.5, rlsd_lambda_decay_steps: 0,
    rlsd_lambda_warmup_steps: 0, rlsd_negative_only: false, rlsd_reweight_clip_range: 0.2, rollout_importance_sampling_mode: null,
    rollout_importance_sampling_threshold: 2.0, rpo_alpha: null, sdar_gate_beta: 5.0, sdar_loss_coef: 0.0,
    seq_kd: false, sft_alpha: 0, simpo_gamma: 1, sleep_level: 0, soft_cache_length: null, soft_max_length: null,
    sync_ref_model: false, tau_neg: 1.05, tau_pos: 1.0, teacher_adapters: [], teacher_deepspeed: null, teacher_kl_coef: 1.0,
    teacher_model: null, teacher_model_revision: null, teacher_model_server: null, teacher_model_type: null,
    teacher_tag_key: dataset, temperature: 0.9, top_entropy_quantile: 1.0, top_k: -1, top_p: 1.0, undesirable_weight: 1.0,
    use_gym_env: null, use_vllm: false, vf_coef: 0.1, vllm_enable_lora: false, vllm_enable_prefix_caching: true,
    vllm_max_num_seqs: null, vllm_mode: null, vllm_server_base_url: null, vllm_server_group_port: null,
    vllm_server_host: null, vllm_server_pass_dataset: false, vllm_server_port: [8000], vllm_server_timeout: 240.0,
    vllm_use_async_engine: null, wandb_log_unique_prompts: null, whiten_rewards: false}
deploy:
  {api_key: null, host: 0.0.0.0, log_interval: 20, log_level: info, max_logprobs: 20, owned_by: swift, port: 8000,
    served_model_name: null, ssl_certfile: null, ssl_keyfile: null, verbose: true, vllm_use_async_engine: true}
grpo:
  {beta: 0.04, cosine_max_len: 512, dataloader_drop_last: true, generation_batch_size: 8, gradient_accumulation_steps: 1,
    greater_is_better: true, kl_in_reward: false, loss_type: grpo, metric_for_best_model: reward, per_device_train_batch_size: 8,
    scale_rewards: group, steps_per_generation: 1, truncation_strategy: left}
dpo kto rm:
  {beta: 0.1, generation_batch_size: null, steps_per_generation: null}
gkd:
  {beta: 0.5, generation_batch_size: 16, padding_side: left, steps_per_generation: 16}
export:
  {commit_message: update files, exist_ok: false, group_size: 128, hub_private_repo: false, mcore_adapter: null,
    mcore_model: null, quant_batch_size: 1, quant_n_samples: 256, save_missing_weights: false, template_mode: train,
    test_convert_dtype: null, test_convert_precision: false, thread_count: null, to_cached_dataset: false,
    to_hf: false, to_mcore: false, to_ollama: false, to_peft_format: false}
gkd dpo kto rm:
  {cosine_max_len: null, kl_in_reward: null, scale_rewards: null}
gkd sft dpo kto rm:
  {dataloader_drop_last: false, gradient_accumulation_steps: 16, greater_is_better: false, metric_for_best_model: loss,
    per_device_train_batch_size: 1}
export grpo gkd sft dpo kto rm:
  {hub_model_id: null, output_dir: null, push_to_hub: false}
infer deploy:
  {infer_backend: transformers, lmdeploy_cache_max_entry_count: 0.8, lmdeploy_quant_policy: 0, lmdeploy_session_len: null,
    lmdeploy_tp: 1, lmdeploy_vision_batch_size: 1, max_batch_size: 1, metric: null, reranker_use_activation: true,
    result_path: null, sglang_context_length: null, sglang_disable_cuda_graph: false, sglang_disable_custom_all_reduce: true,
    sglang_dp_size: 1, sglang_enable_dp_attention: false, sglang_enable_ep_moe: false, sglang_ep_size: 1,
    sglang_kv_cache_dtype: auto, sglang_mem_fraction_static: null, sglang_pp_size: 1, sglang_quantization: null,
    sglang_speculative_algorithm: null, sglang_speculative_eagle_topk: null, sglang_speculative_num_draft_tokens: null,
    sglang_speculative_num_steps: null, sglang_tp_size: 1, val_dataset_sample: null, vllm_enable_prefix_caching: null,
    vllm_max_num_seqs: 256, write_batch_size: 1000}
grpo/lora gkd/lora sft/lora dpo/lora kto/lora rm/lora:
  {learning_rate: 0.0001}
grpo/full gkd/full sft/full dpo/full kto/full rm/full:
  {learning_rate: 1.0e-05}
infer deploy export:
  {load_args: true, max_new_tokens: null, merge_lora: false, remove_unused_columns: true, temperature: null}
infer deploy export sft:
  {loss_scale: default, repetition_penalty: null, top_k: null, top_p: null}
kto:
  {loss_type: kto}
dpo:
  {loss_type: [sigmoid]}
gkd sft rm:
  {loss_type: null}
sft:
  {max_new_tokens: 64, temperature: 0.0}
rm:
  {num_labels: 1, task_type: seq_cls}
infer deploy export grpo gkd sft dpo kto:
  {num_labels: null, task_type: causal_lm}
infer deploy export grpo sft dpo kto rm:
  {padding_side: right}
deploy export grpo gkd sft dpo kto rm:
  {stream: false}
infer:
  {stream: true, vllm_use_async_engine: false}
infer deploy export gkd sft dpo kto rm:
  {truncation_strategy: delete}
infer deploy grpo gkd dpo kto rm:
  {vllm_data_parallel_size: 1, vllm_disable_cascade_attn: false, vllm_disable_custom_all_reduce: true, vllm_enable_expert_parallel: false,
    vllm_enforce_eager: false, vllm_engine_kwargs: {}, vllm_gpu_memory_utilization: 0.9, vllm_limit_mm_per_prompt: null,
    vllm_max_lora_rank: 16, vllm_max_model_len: null, vllm_mm_processor_cache_gb: null, vllm_pipeline_parallel_size: 1,
    vllm_quantization: null, vllm_reasoning_parser: null, vllm_speculative_config: null, vllm_tensor_parallel_size: 1}
