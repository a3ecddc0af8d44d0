# The small Conformer with everything that nemo_ext offers for speech recognition:
#   python examples/asr/train.py --config-name=everything \
#       model.train_ds.manifest_filepath=train.json model.validation_ds.manifest_filepath=dev.json
# The base recipe brings the fused preprocessor and SpecAugment. For another script or recipe, point NEMO_EXT_CALLBACKS
# at this file: FastFrontEnd then swaps those two in.
defaults:
  - conformer_ctc_small
  - _self_

name: everything

model:
  train_ds: {num_workers: 2}
  validation_ds: {num_workers: 2}

trainer:
  callbacks:
    - _target_: nemo.collections.ext.FastFrontEnd
    - _target_: nemo.collections.ext.LengthBucketing
    - _target_: nemo.collections.ext.ExactEvaluation
    - _target_: nemo.collections.ext.Prefetch

exp_manager:
  resume_if_exists: true
