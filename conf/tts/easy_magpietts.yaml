# EasyMagpieTTS on a Qwen2.5-1.5B decoder, trained on lhotse Shar with cached codes. Fill in each ???:
#   python examples/tts/train.py model.codecmodel_path=codec.nemo train_shar=shar/train validation_shar=shar/dev
# For conversations, add: multi_turn=true
name: easy-magpietts
train_shar: ???
validation_shar: ???
multi_turn: false

model:
  # nemo.collections.tts.models.EasyMagpieTTSModel trains the same single-turn model, with nothing offloaded.
  target: nemo.collections.ext.OffloadedEasyMagpieTTSModel
  codecmodel_path: ???

  recompute: auto  # Just enough layers run again in the backward pass for the batch in hand to fit.
  activation_budget: null  # Such as 30GiB; null is what the device has free.

  offload:
    codec: true
    validation_models: true
  run_val_inference: true
  use_multilingual_asr: false  # true scores with Whisper in place of the ASR model.
  eval_models:  # A model name or a local path; null is NeMo's choice.
    asr: null
    speaker: null
    whisper: null

  use_multiturn_dataset: ${multi_turn}
  condition_on_user_speech: ${multi_turn}
  mask_user_on_loss: ${multi_turn}

  transformer_hf_backend: Qwen/Qwen2.5-1.5B  # Only its shape is read; the weights start at random, in float32.
  embedding_dim: 1536
  hidden_dim: ${model.embedding_dim}
  disable_lm_text_head: true
  frame_stacking_factor: 2
  local_transformer_type: autoregressive
  local_transformer_hidden_dim: ${model.embedding_dim}
  local_transformer_n_layers: 3
  local_transformer_n_heads: 12
  training_modes:
    - {text_input_mode: streaming, streaming_phonemes_delay: 0, streaming_speech_delay: 4}
  cfg_unconditional_prob: 0.05

  text_tokenizers:
    english_phoneme:  # The name that NeMo's datasets use for a cut with no `tokenizer_names`.
      _target_: AutoTokenizer
      pretrained_model: ${model.transformer_hf_backend}

  load_cached_codes_if_available: true
  context_duration_min: 5.0
  context_duration_max: 5.0

  train_ds:
    use_lhotse: true
    volume_norm: true
    dataset:
      shar_path: ${train_shar}
      batch_duration: 200  # Seconds of audio a GPU; raise it to use the memory that offloading frees.
      use_bucketing: true
      num_buckets: 20
      concurrent_bucketing: false  # With num_workers=0, its thread keeps the process from exiting.
      shuffle: true
      num_workers: 4
      pin_memory: true

  validation_ds:
    use_lhotse: true
    volume_norm: true
    dataset:
      shar_path: ${validation_shar}
      batch_duration: 60
      force_finite: true
      force_map_dataset: true
      shard_seed: 0
      num_workers: 2

  optim:
    _target_: torch.optim.AdamW
    lr: 1.0e-4
    sched: {name: ExponentialLR, gamma: 0.998}

trainer:
  accelerator: gpu
  devices: -1
  num_nodes: 1
  strategy: ddp_find_unused_parameters_true
  precision: bf16-mixed
  max_steps: 200000
  limit_train_batches: 1000  # Shar repeats for ever, so this is what makes an epoch.
  gradient_clip_val: 2.5
  num_sanity_val_steps: 0
  use_distributed_sampler: false  # Lhotse shards the data itself.
  log_every_n_steps: 100
  enable_checkpointing: false  # exp_manager adds both.
  logger: false

exp_manager:
  exp_dir: null
  name: ${name}
  checkpoint_callback_params: {monitor: val_loss, mode: min, save_top_k: 3, always_save_nemo: true}
  resume_if_exists: true
  resume_ignore_no_checkpoint: true
