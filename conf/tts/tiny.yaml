# A tiny EasyMagpieTTS that learns a toy dialogue task on a CPU in seconds.
#   nemo-ext demo tts --output toy
#   python examples/tts/train.py --config-name=tiny assets=toy
name: tiny-emtts
assets: ???  # The folder that `nemo-ext demo tts --output` wrote.
train_shar: ${assets}/train
validation_shar: ${assets}/validation
multi_turn: true

model:
  target: nemo.collections.ext.OffloadedEasyMagpieTTSModel
  codecmodel_path: ${assets}/codec.nemo
  transformer_hf_backend: ${assets}/decoder
  embedding_dim: 32
  hidden_dim: 32
  disable_lm_text_head: true
  training_modes:
    - {text_input_mode: streaming, streaming_phonemes_delay: 0, streaming_speech_delay: 1}
  text_tokenizers:
    english_phoneme:  # The name that NeMo's datasets use for a cut with no `tokenizer_names`.
      _target_: nemo.collections.common.tokenizers.text_to_speech.tts_tokenizers.EnglishCharsTokenizer

  load_cached_codes_if_available: true
  context_duration_min: 0.1
  context_duration_max: 0.1

  use_multiturn_dataset: ${multi_turn}
  condition_on_user_speech: ${multi_turn}
  mask_user_on_loss: ${multi_turn}

  offload: {codec: true, validation_models: true}
  run_val_inference: true
  inference_use_cfg_in_val: false
  eval_models:
    asr: ${assets}/asr.nemo
    speaker: ${assets}/speaker.nemo

  train_ds:
    use_lhotse: true
    volume_norm: false
    dataset: {shar_path: "${train_shar}", batch_size: 8, shuffle: true, shuffle_buffer_size: 40, shard_seed: 0}

  validation_ds:
    use_lhotse: true
    volume_norm: false
    dataset: {shar_path: "${validation_shar}", batch_size: 4, force_finite: true, force_map_dataset: true, shard_seed: 0}

  optim: {_target_: torch.optim.AdamW, lr: 5.0e-3}

trainer:
  accelerator: auto
  devices: 1
  max_steps: 300
  limit_train_batches: 300
  num_sanity_val_steps: 0
  use_distributed_sampler: false  # Lhotse shards the data itself.
  log_every_n_steps: 10
  enable_checkpointing: false  # exp_manager adds both.
  logger: false

exp_manager:
  exp_dir: ${assets}/runs
  name: ${name}
  checkpoint_callback_params: {monitor: val_loss, mode: min, save_top_k: 1, always_save_nemo: true}
