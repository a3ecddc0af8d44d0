"""Building the stock model of a recipe or a `.nemo` file, as NeMo's training scripts would."""

from pathlib import Path
from typing import Any

import sentencepiece
from nemo.collections.asr import models
from nemo.collections.common.tokenizers.canary_tokenizer import CanaryTokenizer
from nemo.core.classes import ModelPT
from omegaconf import DictConfig, OmegaConf

from nemo_ext.cli.convert.config import to_stock
from nemo_ext.cli.formats.archives import is_archive
from nemo_ext.cli.formats.recipes import load_recipe, section
from nemo_ext.errors import InputError
from nemo_ext.ops.normalize.options import FIXED, kind_of
from nemo_ext.quiet_nemo import explained

_ERRORS_ONLY = 2
_DATA_SECTIONS = ("train_ds", "validation_ds", "test_ds")
# With this learning rate the optimizer does all its work, yet every set-up meets the same weights. The recipe's own
# would not do: it may be as large as 5, to be scaled by the schedule that we remove.
_NEGLIGIBLE_RATE = 1e-12


def stock_model(recipe: DictConfig, origin: Path, folder: Path) -> tuple[ModelPT, bool, list[str]]:
    """The model, whether it came from a `.nemo` file, and notes for the user. `folder` takes what must be built."""
    own = _model_config(recipe, origin)
    optim = {key: value for key, value in (own.get("optim") or {}).items() if key != "sched"}
    with explained(f"NeMo cannot build the model of {origin}", "correct the recipe, or add an override"):
        saved = origin if is_archive(origin) else None if "encoder" in own else _fine_tuned_file(recipe)
        config = own if saved in (None, origin) else _model_config(load_recipe(saved), saved)
        if not isinstance(config.get("preprocessor"), dict):
            raise InputError(f"{origin} has no model.preprocessor section; give the recipe or .nemo file of the model.")
        if kind_of(config["preprocessor"].get("normalize")) == FIXED:
            config["preprocessor"]["normalize"] = None  # stock crashes on fixed statistics in a batch
        config = to_stock(config, strict=False)
        config["optim"] = (optim or {"name": "adamw"}) | {"lr": _NEGLIGIBLE_RATE}
        if not saved:
            _build_special_tokens(section(recipe, "spl_tokens", origin, allow_unset=True), config, folder)
            model = _build(config, origin)
            note = "The weights are untrained, so decoding and the fused joint take longer than they will later on."
            return model, False, [note] if hasattr(model, "joint") else []
        model = models.ASRModel.restore_from(str(saved), OmegaConf.create(config), map_location="cpu")
        if saved != origin:
            _change_vocabulary(model, own)
        return model, True, []


def _model_config(recipe: DictConfig, origin: Path) -> dict[str, Any]:
    config = section(recipe, "model", origin, allow_unset=True, without=_DATA_SECTIONS) or {}
    return {key: value for key, value in config.items() if not str(key).endswith("_ds")}


def _fine_tuned_file(recipe: DictConfig) -> Path | None:
    """A fine-tuning recipe describes the data and the optimizer, and names a model for the rest."""
    if path := recipe.get("init_from_nemo_model"):
        return Path(path).expanduser()
    if name := recipe.get("init_from_pretrained_model"):
        return Path(models.ASRModel.from_pretrained(name, return_model_file=True))
    return None


def _change_vocabulary(model: Any, fine_tuning: dict[str, Any]) -> None:
    """The vocabulary's size sets the cost of the decoder and the joint."""
    tokenizer, characters = fine_tuning.get("tokenizer") or {}, fine_tuning.get("char_labels") or {}
    if tokenizer.get("update_tokenizer"):
        model.change_vocabulary(new_tokenizer_dir=tokenizer["dir"], new_tokenizer_type=tokenizer["type"])
    elif characters.get("update_labels"):
        model.change_vocabulary(new_vocabulary=characters["labels"])


def _build_special_tokens(options: dict[str, Any] | None, config: dict[str, Any], folder: Path) -> None:
    """Canary's recipe leaves this tokenizer to its script, which writes it to `model_dir`. We leave no files."""
    language = ((config.get("tokenizer") or {}).get("langs") or {}).get("spl_tokens")
    if not options or language is None:
        return
    built, existing = folder / "spl_tokens", Path(str(options.get("model_dir")))
    if (existing / "tokenizer.model").is_file() and not options.get("force_rebuild"):
        built = existing
    else:
        sentencepiece.SetMinLogLevel(_ERRORS_ONLY)
        CanaryTokenizer.build_special_tokenizer(options["tokens"], built)
    language["dir"] = str(built)


def _build(config: dict[str, Any], origin: Path) -> ModelPT:
    """NeMo's recipes leave the class to their script, but their sections tell which it is."""
    if "target" in config:
        return models.ASRModel.from_config_dict(OmegaConf.create(config))
    subwords = "tokenizer" in config
    decoder = str((config.get("decoder") or {}).get("_target_")).rpartition(".")[2]
    if "prompt_format" in config:
        name = "EncDecMultiTaskModel"
    elif "joint" in config:
        name = f"EncDec{'HybridRNNTCTC' if 'aux_ctc' in config else 'RNNT'}{'BPE' * subwords}Model"
    elif decoder == "ConvASRDecoder":
        name = "EncDecCTCModel" + "BPE" * subwords
    elif decoder == "SpeakerDecoder":
        name = "EncDecSpeakerLabelModel"
    else:
        raise InputError(
            f"{origin}: cannot tell the model's class; add +model.target=nemo.collections.asr.models.<Class>."
        )
    return getattr(models, name)(OmegaConf.create(config))
