_EMTTS = "nemo.collections.tts.models.easy_magpietts"
_INFERENCE = "nemo.collections.tts.models.easy_magpietts_inference"

NAMES = [
    ("lightning.fabric.utilities.device_dtype_mixin", "_update_properties"),
    ("nemo.core.classes.modelPT", "ModelPT._cfg"),
    ("nemo.core.classes.modelPT", "ModelPT._is_model_being_restored"),
    (_EMTTS, "EasyMagpieTTSModel._eval_asr_model"),
    (_EMTTS, "EasyMagpieTTSModel._eval_speaker_verification_model"),
    (_EMTTS, "EasyMagpieTTSModel._utmos_calculator"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._codec_converter"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._codec_helper"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._codec_model"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._load_audio_for_inference"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._lt_helper"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._predict_phoneme_tokens"),
    (f"{_EMTTS}_preference_optimization", "EasyMagpieTTSModelOnlinePO._reference_model"),
    ("torch", "ops.aten._index_put_impl_"),
    ("torch", "ops.aten._unique2"),
    ("torch.nn", "Module._compiled_call_impl"),
    ("torch._dynamo", "OptimizedModule._orig_mod"),
    ("torch", "ops.aten.add.Tensor._schema"),
    ("transformers", "Qwen2Config._attn_implementation"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._predict_audio_codes"),
    (_INFERENCE, "EasyMagpieTTSInferenceModel._prepare_streaming_input"),
]
