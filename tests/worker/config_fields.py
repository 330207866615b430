"""Every field of the six configs of vLLM that could shape KV, in any supported release."""

# In `vllm/description.py`.
DESCRIBED = {
    "ModelConfig": """
        hf_config dtype quantization quantization_config disable_sliding_window max_model_len
        code_revision model_class_overrides
    """,
    "CacheConfig": """
        cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype kv_cache_dtype_skip_layers
        kv_sharing_fast_prefill sliding_window_cache_dtype
    """,
    "LoRAConfig": """
        lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras
    """,
    "MultiModalConfig": """
        media_io_kwargs mm_processor_kwargs mm_device_do_normalize mm_encoder_attn_backend
        mm_encoder_attn_dtype video_pruning_rate video_pruning_method mm_encoder_fp8_scale_path
        mm_hasher_algorithm
    """,
    "SpeculativeConfig": """
        method draft_model_config code_revision kv_cache_dtype speculator_options
    """,
    "AttentionConfig": """
        use_non_causal
    """,
}
# Keys cover what these bring about: the described fields, the weights in memory, the groups, the
# layers' backends and pages, the tokens, or their hashes.
COVERED_BY_THEIR_EFFECT = {
    "ModelConfig": """
        model model_weights revision runner convert seed hf_text_config hf_config_path hf_overrides
        config_format model_impl word_embeddings_untied_by_checkpoint multimodal_config tokenizer
        tokenizer_mode tokenizer_revision io_processor_plugin trust_remote_code
        spec_target_max_model_len
    """,
    "CacheConfig": """
        block_size kv_cache_layout prefix_match_unit is_attention_free sliding_window
        prefix_caching_hash_algo mamba_page_size_padded skip_page_size_padded mamba_block_size
        mamba_cache_mode replayssm_buffer_len use_replayssm use_kda_recoverssm
        effective_attention_block_size hash_block_size swa_bounded_replay
    """,
    "LoRAConfig": """
        default_mm_loras
    """,
    "MultiModalConfig": """
        language_model_only mm_encoder_only interleave_mm_strings
    """,
    "SpeculativeConfig": """
        model subfolder revision quantization custom_method attention_backend
        draft_tensor_parallel_size draft_decode_context_parallel_size draft_parallel_config
        draft_load_config target_model_config target_parallel_config disable_lookahead_block_hashes
        resolved_draft_num_redundant_experts
    """,
    "AttentionConfig": """
        backend backend_per_kind indexer_kv_dtype hisparse_config
    """,
}
# The same KV by other arithmetic. A hit then rounds as the storing engine did, as it does between
# two batches on one engine.
CHOOSE_A_KERNEL = {
    "ModelConfig": """
        enforce_eager disable_cascade_attn
    """,
    "LoRAConfig": """
        fully_sharded_loras specialize_active_lora split_k_reduction
    """,
    "MultiModalConfig": """
        mm_encoder_tp_mode
    """,
    "SpeculativeConfig": """
        enforce_eager moe_backend index_share_for_mtp_iteration draft_enable_eplb
    """,
    "AttentionConfig": """
        minimax_m3_msa_decode_backend flash_attn_version flash_attn_max_num_splits_for_cuda_graph
        tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph use_trtllm_attention
        disable_flashinfer_q_quantization mla_prefill_backend use_prefill_query_quantization
        trtllm_ragged_backend indexer_decode_cp indexer_sparse_logits indexer_logits_dtype
        indexer_tp_shard_min_rows sparse_mla_shard_q sparse_mla_shard_q_min_tokens
        minimax_m3_indexer_cp sparse_mla_force_mqa sparse_mla_prefill_workspace_factor
        flex_attn_block_m flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size
        sparse_mla_shard_q_mode flashinfer_paged_backend
    """,
}
# Sizes, limits, access, sampling, drafting and where things are kept.
CANNOT_SHAPE_KV = {
    "ModelConfig": """
        is_submodel_config allowed_local_media_path allowed_media_domains
        allow_deprecated_quantization return_sampling_mask max_logprobs logprobs_mode
        use_fp64_gumbel enable_trace_replay skip_tokenizer_init enable_prompt_embeds
        served_model_name hf_token generation_config override_generation_config enable_sleep_mode
        sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
        enable_nccl_comm_suspend checkpoint_prepare_on_startup enable_cumem_allocator
        logits_processors renderer_num_workers pooler_config masked_token_ids
    """,
    "CacheConfig": """
        user_specified_block_size gpu_memory_utilization num_gpu_blocks_override
        enable_prefix_caching prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint
        num_gpu_blocks num_cpu_blocks simple_cpu_offload_num_blocks kv_cache_size_tokens
        kv_cache_max_concurrency cache_hit_alignment_tokens kv_cache_memory_bytes
        enable_extensible_kv_cache kv_offloading_size kv_offloading_backend _block_size_resolved
        _extensible_kv_cache_resolved
    """,
    "LoRAConfig": """
        max_lora_rank max_loras max_cpu_loras max_lora_cls_labels max_expert_lora_rank
    """,
    "MultiModalConfig": """
        limit_per_prompt enable_mm_embeds mm_processor_cache_gb mm_processor_cache_type
        mm_shm_cache_max_object_size_mb mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin skip_mm_profiling mm_tensor_ipc allow_missing_mm_embeddings
        mm_ipc_gpu_memory_gb mm_shm_cache_buffer_name mm_encoder_fp8_scale_save_every_wrap
    """,
    "SpeculativeConfig": """
        num_speculative_tokens tensor_parallel_size max_model_len disable_eagle_block_drop
        draft_lm_head_quantization use_local_argmax_reduction prompt_lookup_max prompt_lookup_min
        parallel_drafting num_speculative_tokens_per_batch_size suffix_decoding_max_tree_depth
        suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens
        suffix_decoding_max_spec_factor suffix_decoding_min_token_prob rejection_sample_method
        synthetic_acceptance_rates synthetic_acceptance_length enable_adaptive_verification
        draft_sample_method dspark_draft_topk xpress_topc fly_window_size fly_entropy_threshold
        fly_entropy_top_k prefill_context_kv_only prefill_skip_draft_verification
        draft_temperature_scale
    """,
}
