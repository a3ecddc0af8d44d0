"""The methods and arguments of stock's classes that ours were written against: NeMo 2.7's and 3.0's.

One that is not listed may be a way around our `forward`, or an option that ours would ignore.
"""

import inspect

_METHODS_WITH_OPTIONS = ("__init__", "forward", "forward_internal")
_KNOWN = {
    "AudioToMelSpectrogramPreprocessor": """
        __init__ dither exact_pad features filter_banks frame_splicing get_features highfreq input_example
        input_types log log_zero_guard_type log_zero_guard_value lowfreq mag_power mel_norm n_fft n_window_size
        n_window_stride nb_augmentation_prob nb_max_freq normalize output_types pad_to pad_value preemph
        restore_from rng sample_rate save_to stft_conv stft_exact_pad use_torchaudio window window_size
        window_stride
    """,
    "SpectrogramAugmentation": """
        __init__ forward freq_masks freq_width input_spec input_types length mask_value output_types rect_freq
        rect_masks rect_time rng time_masks time_width use_numba_spec_augment use_vectorized_spec_augment
    """,
    "ConformerEncoder": """
        __init__ _calc_context_sizes _create_masks att_chunk_context_size att_context_probs att_context_size
        att_context_style audio_signal bypass_pre_encode cache_last_channel cache_last_channel_len cache_last_time
        causal_downsampling change_attention_model change_subsampling_conv_chunking_factor conv_context_size
        conv_context_style conv_kernel_size conv_norm_type d_model disabled_deployment_input_names
        disabled_deployment_output_names dropout dropout_att dropout_emb dropout_pre_encoder enable_pad_mask feat_in
        feat_out ff_expansion_factor forward forward_for_export forward_internal get_initial_cache_state
        global_attn_separate global_tokens global_tokens_spacing input_example input_types input_types_for_export
        length n_heads n_layers output_types output_types_for_export pos_emb_max_len reduction reduction_factor
        reduction_position self_attention_model set_default_att_context_size set_max_audio_length
        setup_streaming_params stochastic_depth_drop_prob stochastic_depth_mode stochastic_depth_start_layer
        streaming_post_process subsampling subsampling_conv_channels subsampling_conv_chunking_factor
        subsampling_factor sync_max_audio_length untie_biases update_max_seq_length use_bias use_pytorch_sdpa
        use_pytorch_sdpa_backends xscaling
    """,
    "RNNTJoint": """
        __init__ _joint_net_modules _prepare_for_export _update_adapter_cfg_input_dim add_adapter compute_wer
        decoder_outputs disabled_deployment_input_names encoder_lengths encoder_outputs experimental_fuse_loss_wer
        forward fuse_loss_wer fused_batch_size get_hypotheses input_example input_types joint_after_projection
        jointnet keep_hypotheses log_softmax loss masking_prob num_classes num_classes_with_blank num_extra_outputs
        output_types preserve_memory project_encoder project_prednet set_fuse_loss_wer set_fused_batch_size set_loss
        set_wer transcript_lengths transcripts vocabulary wer
    """,
}


def unknown_members(stock_class: type) -> list[str]:
    defined = vars(stock_class)
    members = {name for name, value in defined.items() if inspect.isroutine(value) or isinstance(value, property)}
    for method in members.intersection(_METHODS_WITH_OPTIONS):
        members |= inspect.signature(defined[method]).parameters.keys() - {"self"}
    return sorted(members - set(_KNOWN[stock_class.__name__].split()))
