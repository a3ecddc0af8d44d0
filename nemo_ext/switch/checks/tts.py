"""Which EasyMagpieTTS models the lean methods serve, and a comparison with the installed stock's methods."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nemo_ext.attributes import overridden
from nemo_ext.switch.checks.rounding import expect_same, gradients, has_coarse_products
from nemo_ext.switch.watch import Watch, full_name

# What the lean methods read the weights of, or call on other shapes or fewer times than stock's do.
_PARTS = (
    *("local_transformer", "local_transformer_in_projection", "local_transformer_audio_out_projection"),
    *("local_transformer_out_projections", "audio_embeddings", "audio_in_projection", "cas_encoder"),
    *("audio_out_projection", "final_proj", "phoneme_final_proj", "cross_entropy_loss"),
)
_DROPOUT_PROBABILITIES = ("dropout_text_input_prob", "cfg_unconditional_prob")
_STEPS = 4

Twins = Callable[[Any], tuple[Any, Any]]


def parts_of(model: Any) -> list[Any]:
    return [getattr(model, name, None) for name in _PARTS]


def watch(model: Any, twins: Twins, *parts: Any) -> Watch:
    roots = {name: part for name, part in zip(_PARTS, parts, strict=True) if isinstance(part, nn.Module)}
    return Watch(roots, live=("cache", "use_cache"))


def unsupported_reason(model: Any, watch: Watch, twins: Twins, *parts: Any) -> str | None:
    for name, part in zip(_PARTS, parts, strict=True):
        if part is not None and not isinstance(part, nn.Module):
            return f"{name} is a {full_name(type(part))}"
        if getattr(getattr(model, "_lt_helper", None), name, part) is not part:
            return f"{name} has been replaced, and stock's local transformer goes on using the old one"
    dropouts = (path for path, part in watch.parts.items() if "Dropout" in type(part).__name__ and part.p)
    return next((f"{path} is on" for path in dropouts), None)


def compare(model: Any, twins: Twins, *parts: Any, watch: Watch, device: torch.device, backend: str) -> None:
    """A few training steps and a few steps of generation, on the model's own weights."""
    stock, lean = twins(model)
    dtypes = {weight.dtype for part in (model.decoder, model.final_proj) for weight in part.parameters()}
    half = next((dtype for dtype in dtypes if dtype.itemsize < 4), None)
    is_coarse = half is not None or has_coarse_products(device)
    expect = functools.partial(expect_same, is_coarse=is_coarse, coarse_share=0.15 if half else 0.03)
    batch = _batch(model, device)
    with torch.autocast(device.type, half) if half else torch.set_grad_enabled(torch.is_grad_enabled()):
        if hasattr(stock, "process_batch"):
            for seed, dropout in enumerate((None, *_DROPOUT_PROBABILITIES)):
                wants_gradients = torch.is_grad_enabled() and not half and dropout is None
                expect(*(_training_step(twin, batch, seed, dropout, wants_gradients) for twin in (lean, stock)))
        with torch.no_grad():
            _compare_generation(stock, lean, batch, expect, is_coarse)


def _batch(model: Any, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    codebooks, stack = (model.num_audio_codebooks,), model.frame_stacking_factor
    kinds = {
        "text": ((), 5, min(model.eos_id, 20)),
        "context_text_tokens": ((), 3, min(model.eos_id, 20)),
        "audio_codes": (codebooks, 4 * stack, model.codebook_size),
        "context_audio_codes": (codebooks, 3 * stack, model.codebook_size),
    }
    if model.phoneme_tokenizer is not None:
        kinds["phoneme_tokens"] = ((), 6, min(model.phoneme_vocab_size, 5))
    batch = {}
    for name, (shape, length, count) in kinds.items():
        batch[name] = torch.randint(count, (2, *shape, length), generator=generator, device="cpu").to(device)
        batch[f"{name}_lens"] = torch.tensor([length, length - 1], device=device)
    return batch


def _training_step(model: Any, batch: Any, seed: int, dropout: str | None, wants_gradients: bool) -> dict[str, Tensor]:
    """One step's results, with only the input dropout that `dropout` names, if any."""
    outputs = []

    def process_batch(**inputs: Any) -> Any:
        outputs.append(type(model).process_batch(model, **inputs))
        return outputs[0]

    vars(model).update({name: float(name == dropout) for name in _DROPOUT_PROBABILITIES})
    _seed(seed)
    with torch.set_grad_enabled(wants_gradients), overridden(model, "process_batch", process_batch):
        loss = model.training_step(batch, 0)
    results = {"the loss": loss.detach(), "the next random number": torch.tensor(random.random())}
    targets, lengths = outputs[0].audio_codes_target, outputs[0].audio_codes_lens_target
    is_target = torch.arange(targets.shape[2], device=lengths.device) < lengths[:, None]
    for name in ("logits", "local_transformer_logits"):
        if (logits := getattr(outputs[0], name)) is not None:  # The lean step's are one row of the targets alone.
            results[f"the {name}"] = (logits[0] if len(logits) == 1 else logits[is_target]).detach()
    # The gradients of the matrices would be as large as the model.
    vectors = {name: each for name, each in model.named_parameters() if each.requires_grad and each.dim() == 1}
    return {name: value.float() for name, value in (results | gradients(loss, vectors)).items()}


def _compare_generation(stock: Any, lean: Any, batch: Any, expect: Callable[..., None], is_coarse: bool) -> None:
    """Each step starts from stock's state, so a sample that rounding changes affects no later step."""
    context = {name: value for name, value in batch.items() if name.startswith("context")}
    options = {
        "use_cfg": True,
        "cfg_scale": 2.0,
        "use_local_transformer": hasattr(stock, "local_transformer"),
        "topk": 3,
    }
    states = []
    for twin in (stock, lean):
        _seed(0)
        states.append(twin.streaming_init(**context, **options, use_inference_mode=False))
    state, ours = states
    expect(*({"the context": each.full_context_embedding.float()} for each in (ours, state)))
    # Skip the wait before speech, which a recipe may make long.
    state.text_tokens_seen += max(state.config.training_mode.streaming_speech_delay - 1, 0)
    differing_steps = 0
    for step in range(_STEPS):
        ours = copy.deepcopy(state)
        before = dict(vars(ours))
        for twin, each in ((lean, ours), (stock, state)):
            _seed(step)
            twin.streaming_step(each, batch["text"][:, step], use_inference_mode=False)
        expect(*({"the decoder's state": each.last_hidden.float()} for each in (ours, state)))
        differing = [name for name, value in vars(state).items() if _integers_differ(getattr(ours, name), value)]
        # Rounding cannot explain a field that only stock's step writes.
        if unknown := [name for name in differing if getattr(ours, name) is before[name]]:
            raise AssertionError(f"stock's step also updates {', '.join(unknown)}")
        differing_steps += bool(differing)
    if differing_steps > (_STEPS if is_coarse else 1):
        raise AssertionError("the generated codes are not stock's")


def _integers_differ(ours: Any, stock: Any) -> bool:
    return isinstance(stock, Tensor) and not stock.is_floating_point() and (ours is None or not ours.equal(stock))


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
