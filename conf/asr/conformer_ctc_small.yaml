# A Conformer-CTC small enough to train on two CPU cores. `nemo-ext demo` trains it.
# Only the two `nemo.collections.ext` lines differ from a stock recipe.
name: conformer_ctc_small

model:
  sample_rate: 16000
  labels: [" ", "a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m",
           "n", "o", "p", "q", "r", "s", "t", "u", "v", "w", "x", "y", "z", "'"]
  ctc_reduction: mean_batch
  log_prediction: false

  train_ds:
    manifest_filepath: ???
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 8
    shuffle: true
    num_workers: 0

  validation_ds:
    manifest_filepath: ???
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 8
    shuffle: false
    num_workers: 0

  preprocessor:
    _target_: nemo.collections.ext.FusedMelPreprocessor
    sample_rate: ${model.sample_rate}
    window_size: 0.025
    window_stride: 0.01
    n_fft: 512
    features: 80
    normalize: per_feature
    dither: 1.0e-5
    pad_to: 0

  spec_augment:
    _target_: nemo.collections.ext.FastSpecAugment
    freq_masks: 2
    freq_width: 10
    time_masks: 2
    time_width: 0.05

  encoder:
    _target_: nemo.collections.asr.modules.ConformerEncoder
    feat_in: ${model.preprocessor.features}
    n_layers: 2
    d_model: 96
    n_heads: 4
    subsampling: striding
    subsampling_factor: 4
    subsampling_conv_channels: 32
    conv_kernel_size: 15
    conv_norm_type: layer_norm
    dropout: 0.0
    dropout_pre_encoder: 0.0
    dropout_att: 0.0

  decoder:
    _target_: nemo.collections.asr.modules.ConvASRDecoder
    feat_in: ${model.encoder.d_model}
    num_classes: -1
    vocabulary: ${model.labels}

  optim:
    name: adamw
    lr: 3.0e-3
    weight_decay: 1.0e-3
    sched:
      name: CosineAnnealing
      warmup_ratio: 0.1
      min_lr: 1.0e-5

trainer:
  accelerator: auto
  devices: 1
  strategy: auto
  max_epochs: 12
  max_steps: -1
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  num_sanity_val_steps: 0
  callbacks: []
  # exp_manager supplies both.
  logger: false
  enable_checkpointing: false

exp_manager:
  exp_dir: null
  name: ${name}
  create_tensorboard_logger: true
  checkpoint_callback_params:
    monitor: val_wer
    mode: min
    save_top_k: 1
  resume_if_exists: false
  resume_ignore_no_checkpoint: true
