"""The model options that this package adds or borrows from NeMo's main branch, and their checks."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from nemo_ext.checks import check_flag
from nemo_ext.errors import InputError

Config = Mapping[Any, Any]
_Value = TypeVar("_Value", bool, str)

OFFLOAD = {"codec": True, "validation_models": True}
EVAL_MODELS = {"asr": "nvidia/parakeet-ctc-0.6b", "speaker": "titanet_large", "whisper": "openai/whisper-large-v3"}
MULTI_TURN = ("use_multiturn_dataset", "condition_on_user_speech", "mask_user_on_loss")
# The section that those move to under a NeMo with its own multi-turn training, which would otherwise act on them.
OWN_MULTI_TURN = "nemo_ext_multi_turn"
# Set in the config of a model that was trained to end its turns with an EOS. Older models need `agent_mask` for that.
ENDS_TURNS = "nemo_ext_ends_turns"

# Options of NeMo's main branch that NeMo 3.0.0 would silently ignore. Each is off when it is false, 0 or null.
NOT_IMPLEMENTED = (
    "add_text_bos",
    "add_tts_sil_begining_prob",
    "agent_mask_include_transition_prefix",
    "debug_decode_agent_mask",
    "drop_eos_from_audio_input_sample_prob",
    "enable_phoneme_text_input",
    "partial_phoneme_text_prob",
    "phoneme_turn_dropout_batch_prob",
    "phoneme_turn_dropout_turn_prob",
    "phoneme_turn_max_words_to_drop",
    "remove_user_turns_prob",
    "use_aligned_text_head",
    "use_ctc_timestamp_head",
    "use_timestamp_head",
    "use_tts_ctc_head",
    "use_user_speaking_end_token",
    "use_user_speaking_token",
    "user_audio_boundary_trim",
    "user_cond_silence_augmentation_prob",
    "user_cond_trim_augmentation_base",
    "user_cond_trim_augmentation_sample_prob",
    "user_cond_trim_augmentation_turn_prob",
)
# More such options. Earlier releases saved models that hold and ignore them, so they are refused only in a recipe.
NOT_IMPLEMENTED_IN_RECIPES = (
    "activation_checkpointing",
    "cas_chunk_size",
    "challenging_text_end_prob",
    "challenging_text_start_prob",
    "challenging_texts_path",
    "codec_decode_batch_size",
    "context_audio_shuffle_batch_prob",
    "feature_masking",
    "phoneme_loss_mask_padding",
    "user_cond_sample_silence_augmentation_prob",
)
# Options of NeMo 3.0.0 that work for single utterances only.
SINGLE_TURN_ONLY = ("phoneme_tokenizer", "phoneme_as_text_prob")


def setting(config: Config, key: str, default: Any = None) -> Any:
    """`config.get`, for use within a step.

    Asked for a key that it lacks, a strict DictConfig raises and catches an error. That leaves a reference cycle
    through every calling frame, which keeps the step's logits alive until Python next collects garbage.
    """
    return config.get(key, default) if key in config.keys() else default  # noqa: SIM118


def offload_options(config: Config) -> dict[str, bool]:
    return _section(config, "offload", OFFLOAD, "true or false")


def eval_model_sources(config: Config) -> dict[str, str]:
    return _section(config, "eval_models", EVAL_MODELS, "a model name or a path")


def _section(config: Config, name: str, defaults: dict[str, _Value], expected: str) -> dict[str, _Value]:
    given = config.get(name)
    if given is None:
        return dict(defaults)
    if not isinstance(given, Mapping):
        raise InputError(f"model.{name} is {given!r}; give a mapping with any of: {', '.join(defaults)}.")
    for key, value in given.items():
        if key not in defaults:
            raise InputError(f"model.{name}.{key} is not an option; the options are: {', '.join(defaults)}.")
        if value is not None and not isinstance(value, type(defaults[key])):
            raise InputError(f"model.{name}.{key} is {value!r}; give {expected}.")
    return {key: default if given.get(key) is None else given[key] for key, default in defaults.items()}


def chosen_eval_models(config: Config) -> list[str]:
    """The `eval_models` options that name another model than NeMo's for a role in this run's validation."""
    sources = eval_model_sources(config)
    roles = ("whisper" if config.get("use_multilingual_asr") else "asr", "speaker")
    chosen = [f"eval_models.{role}" for role in roles if sources[role] != EVAL_MODELS[role]]
    return chosen if config.get("run_val_inference") else []


def wants_lean_steps(config: Config) -> bool:
    wanted = setting(config, "lean_steps", True)
    check_flag("model.lean_steps", wanted)
    return wanted


def multi_turn(config: Config) -> dict[str, bool]:
    """The `MULTI_TURN` options, wherever `config` keeps them."""
    set_aside = setting(config, OWN_MULTI_TURN) or {}
    return {key: bool(setting(config, key, setting(set_aside, key))) for key in MULTI_TURN}


def is_multi_turn(config: Config) -> bool:
    return multi_turn(config)["use_multiturn_dataset"]


def conditions_on_user_speech(config: Config) -> bool:
    return is_multi_turn(config) and multi_turn(config)["condition_on_user_speech"]


def switched_on(config: Config, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if config.get(key)]


def check_multi_turn_options(config: Config, *, is_saved: bool = False) -> None:
    """Refuse every option that would otherwise be ignored."""
    refused = switched_on(config, NOT_IMPLEMENTED)
    if not is_saved:
        refused += switched_on(config, NOT_IMPLEMENTED_IN_RECIPES)
        refused += ["cas_encoder_n_layers"] if config.get("cas_encoder_n_layers", 1) != 1 else []
    datasets = {name: config[name] for name in ("train_ds", "validation_ds", "test_ds") if config.get(name)}
    refused += [
        f"{name}.load_normalized_text_percent"
        for name, dataset in datasets.items()
        if dataset.get("load_normalized_text_percent", 1) != 1
    ]
    if not is_saved:
        sections = datasets | {f"{name}.dataset": dataset.get("dataset") or {} for name, dataset in datasets.items()}
        unknown = NOT_IMPLEMENTED + NOT_IMPLEMENTED_IN_RECIPES
        refused += [f"{name}.{key}" for name, section in sections.items() for key in switched_on(section, unknown)]
    if refused:
        raise InputError(f"{_named(refused)}: found only on NeMo's main branch and not implemented here; remove that.")

    if not is_multi_turn(config):
        if idle := switched_on(multi_turn(config), MULTI_TURN):
            warnings.warn(f"{_named(idle)}: no effect without model.use_multiturn_dataset=true.", stacklevel=2)
        return
    if refused := switched_on(config, SINGLE_TURN_ONLY):
        raise InputError(f"{_named(refused)}: not implemented with model.use_multiturn_dataset; remove one of the two.")
    for name, dataset in datasets.items():
        if not dataset.get("use_lhotse"):
            raise InputError(f"model.use_multiturn_dataset reads lhotse cuts only; set model.{name}.use_lhotse=true.")


def _named(keys: list[str]) -> str:
    return ", ".join(f"model.{key}" for key in keys)
