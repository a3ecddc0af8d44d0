# Single-turn EasyMagpieTTS in the shape of NVIDIA's recipe: phonemes beside the text, and the character-aware encoder.
# With a codec of 8 codebooks of 2,016 codes, a step has 16 x 2,024 logits. Each supervision needs an `ipa` field.
#   python examples/tts/train.py --config-name=single_turn model.codecmodel_path=codec.nemo \
#       model.phoneme_tokenizer.tokenizer_path=ipa.json train_shar=shar/train validation_shar=shar/dev
defaults:
  - easy_magpietts
  - _self_

name: easy-magpietts-single-turn

model:
  use_bpe_char_tokenizer: true
  training_modes:
    - {text_input_mode: streaming, streaming_phonemes_delay: 0, streaming_speech_delay: 1}
  dropout_text_input_prob: 0.1

  phoneme_tokenizer:
    _target_: nemo.collections.common.tokenizers.text_to_speech.tts_tokenizers.IPABPETokenizer
    tokenizer_path: ???  # A byte-pair tokenizer.json over IPA, with a <pad> token.
  phoneme_corruption_batch_prob: 0.1
  phoneme_corruption_timestep_ratio: 0.15
