"""What the decoder is given in a multi-turn batch, in training and in generation."""

import itertools
from contextlib import contextmanager

import pytest
import soundfile
import torch
from omegaconf import open_dict
from torch.nn.functional import one_hot

from nemo_ext import ExactEvaluation
from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.errors import InputError
from nemo_ext.tts.batches import CROPPED_TURNS
from nemo_ext.tts.options import ENDS_TURNS
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts import (
    CONVERTER,
    MULTI_TURN,
    build_model,
    loader,
    make_batch,
    make_trainer,
    with_user_turns,
)
from tests.support.tiny_emtts_on_device import Witness, trainer_on

HOP = 320
VARIANTS = {"plain": {}, "stacked and converted": {"frame_stacking_factor": 2, **CONVERTER}}
# Off the grid, two in one row, and one that runs past the end of its row.
TURNS = ((0, 100, 5 * HOP + 7), (0, 12 * HOP, 16 * HOP), (1, 18 * HOP - 1, 30 * HOP))


def conversation(model):
    """Two rows with contexts of different lengths, and two agent turns each."""
    batch = with_user_turns(make_batch(frames=24), TURNS)
    steps = 24 // model.frame_stacking_factor
    text = torch.full((2, steps), model.tokenizer.pad)
    text[:, 3:5] = text[:, 8:10] = torch.tensor([5, model.eos_id])
    agent_mask = torch.zeros(2, steps, dtype=torch.bool)
    agent_mask[:, 3:6] = agent_mask[0, 8:11] = True
    return batch | {
        "text": text,
        "text_lens": torch.tensor([steps, steps - 1]),
        "context_audio_codes_lens": torch.tensor([8, 4]),
        "agent_mask": agent_mask,
    }


@contextmanager
def recording(module, pick):
    seen = []
    hook = module.register_forward_hook(
        lambda _, __, kwargs, output: seen.append(pick(kwargs, output)), with_kwargs=True
    )
    try:
        yield seen
    finally:
        hook.remove()


def decoder_inputs(model):
    return recording(model.decoder, lambda kwargs, _: kwargs["inputs_embeds"].detach())


def validate(model, batch, folder):
    return make_trainer(folder).validate(model, loader([batch]), verbose=False)[0]


def validation_inputs(model, batch, folder):
    with decoder_inputs(model) as seen:
        validate(model, batch, folder)
    return seen[0]


def context_lengths(model, batch):
    keys = ("context_text_tokens", "context_text_tokens_lens", "context_audio_codes", "context_audio_codes_lens")
    return model.prepare_context_tensors(*(batch[key] for key in keys))[1].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_user_turns_are_added_at_their_steps_after_bos_and_the_delay(tmp_path, variant):
    options = VARIANTS[variant]
    stock, model = build_model(**options), build_model(Ours, **MULTI_TURN, **options)
    batch, stack = conversation(model), model.frame_stacking_factor
    unheard = validation_inputs(model, batch | {"user_audio_turn_splitted": None}, tmp_path)
    added = validation_inputs(model, batch, tmp_path) - unheard

    lengths = batch["user_audio_turn_splitted_lens"]
    codes, frames = stock._codec_helper.audio_to_codes(batch["user_audio_turn_splitted"], lengths)
    if stock._codec_converter:
        codes = stock._codec_converter.convert_original_to_new(codes, frames)
    codes, _ = stock.stack_codes(codes.long(), frames, -1, 0, stack, stock.num_audio_codebooks)
    embedded = stock.embed_audio_tokens(codes).detach()
    expected = torch.zeros_like(added)
    for turn, (row, start, end) in enumerate(TURNS):
        bos = context_lengths(stock, batch)[row] + stock.training_modes[0].streaming_speech_delay
        first = -(-start // (HOP * stack))
        for step in range(first, min(end // (HOP * stack), int(batch["audio_codes_lens"][row]) // stack)):
            expected[row, bos + 1 + step] = embedded[turn, step - first]
    assert expected.any(dim=2).any(dim=1).all()
    torch.testing.assert_close(added, expected)


def test_training_and_validation_give_the_decoder_the_same_input(tmp_path):
    model = build_model(Ours, **MULTI_TURN)
    expected = validation_inputs(model, conversation(model), tmp_path)
    with decoder_inputs(model) as seen:
        make_trainer(tmp_path).fit(model, loader([conversation(model)]))
    assert torch.equal(seen[0], expected)


def test_the_users_codes_train_the_audio_embeddings(tmp_path):
    def embeddings_moved_by(batch):
        model = build_model(Ours, **MULTI_TURN, optim={"_target_": "torch.optim.SGD", "lr": 1.0})
        before = model.audio_embeddings[0].weight.detach().clone()
        make_trainer(tmp_path).fit(model, loader([batch]))
        return set((model.audio_embeddings[0].weight != before).any(dim=1).nonzero().flatten().tolist())

    assert embeddings_moved_by(with_user_turns(make_batch())) > embeddings_moved_by(make_batch())


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_recorded_codes_between_turns_cannot_give_the_next_turn_away(tmp_path, variant):
    model = build_model(Ours, **MULTI_TURN, **VARIANTS[variant])
    batch = conversation(model)
    speaking = batch["agent_mask"].repeat_interleave(model.frame_stacking_factor, dim=1)[:, None]
    quiet = batch | {"audio_codes": torch.where(speaking, batch["audio_codes"], silence_of(model))}
    heard = validation_inputs(model, batch, tmp_path)
    model.cfg[ENDS_TURNS] = False  # An older model is fed the codes as they are.
    assert torch.equal(heard, validation_inputs(model, quiet, tmp_path))
    assert not torch.equal(heard, validation_inputs(model, batch, tmp_path))


def test_padding_between_turns_adds_no_text(tmp_path):
    model = build_model(Ours, **MULTI_TURN)
    before = validation_inputs(model, conversation(model), tmp_path)
    model.text_embedding.weight.data[model.tokenizer.pad] += 1
    assert torch.equal(validation_inputs(model, conversation(model), tmp_path), before)


@pytest.mark.parametrize("use_cfg", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_gives_the_decoder_what_training_does(tmp_path, variant, use_cfg):
    model = build_model(Ours, generated_steps=None, **MULTI_TURN, **VARIANTS[variant]).eval()
    batch = conversation(model)
    expected = validation_inputs(model, batch, tmp_path)
    with decoder_inputs(model) as seen:
        model.infer_batch(batch, use_teacher_forced=True, use_cfg=use_cfg)
    if use_cfg:
        model.cfg_unconditional_prob = 1.0
        with decoder_inputs(model) as dropped:
            make_trainer(tmp_path).fit(model, loader([batch]))
        expected = torch.cat([expected, dropped[0]])

    generated, starts = torch.cat(seen, dim=1), context_lengths(model, batch)
    for index in range(len(generated)):
        row = index % 2
        end = starts[row] + 2 + int(batch["audio_codes_lens"][row]) // model.frame_stacking_factor
        # Stock's dropout fills a shorter context's padding too, which its generation does not.
        first = max(starts) if index >= 2 else 0
        torch.testing.assert_close(generated[index, first:end], expected[index, first:end])


def test_mask_user_on_loss_averages_over_the_agents_steps_and_an_eos_after_each_turn(tmp_path):
    model = build_model(Ours, **MULTI_TURN, mask_user_on_loss=True)
    batch = conversation(model)
    with recording(model.final_proj, lambda _, output: output) as logits:
        loss = validate(model, batch, tmp_path)["val_loss"]

    log_probs = logits[0].double().unflatten(2, (2, -1)).log_softmax(dim=3)
    terms, codes = [], torch.where(batch["agent_mask"][:, None], batch["audio_codes"], silence_of(model))
    for row, frames in enumerate(batch["audio_codes_lens"].tolist()):
        ends = {*((6, 11), (6,))[row], frames}
        for step in {*batch["agent_mask"][row].nonzero().flatten().tolist(), frames - 1, *ends}:
            targets = [model.audio_eos_id] * 2 if step in ends else codes[row, :, step]
            terms += [-log_probs[row, step, codebook, target] for codebook, target in enumerate(targets)]
    assert loss == pytest.approx(torch.stack(terms).mean().item(), rel=1e-6)


@pytest.mark.parametrize("lean_steps", [True, False])
@pytest.mark.parametrize("masked", [False, True])
def test_a_crop_teaches_neither_an_eos_nor_a_turn_whose_start_is_lost(masked, lean_steps):
    model = build_model(Ours, **MULTI_TURN, mask_user_on_loss=masked, lean_steps=lean_steps)
    model.final_proj.bias.data.view(2, -1)[:, model.audio_eos_id] = -100  # So only a target gives it a gradient.
    batch = conversation(model) | {"agent_mask": torch.ones(2, 24, dtype=torch.bool)}
    batch["agent_mask"][0, 5] = False  # Row 0 has two turns, and row 1 has one.
    first, second = (batch["audio_codes_lens"] + 1).tolist()

    def share_of_eos_targets(*cropped):
        loss = model.training_step(batch | {CROPPED_TURNS: torch.tensor(cropped, dtype=torch.bool)}, 0)
        return -torch.autograd.grad(loss, model.final_proj.bias)[0].view(2, -1)[:, model.audio_eos_id].sum().item()

    assert share_of_eos_targets((0, 0), (0, 0)) == pytest.approx(3 / (first + second), rel=1e-5)
    assert share_of_eos_targets((0, 1), (0, 0)) == pytest.approx(2 / (first - 1 + second), rel=1e-5)
    assert share_of_eos_targets((1, 0), (1, 1)) == pytest.approx(1 / (first - 6 + 1), rel=1e-5)


def test_the_local_transformers_loss_is_masked_too_and_a_full_mask_changes_nothing(tmp_path):
    options = {**MULTI_TURN, "local_transformer_type": "autoregressive", "local_transformer_hidden_dim": 32}
    plain, masked = build_model(Ours, **options), build_model(Ours, **options, mask_user_on_loss=True)
    batch = conversation(plain)
    everything = batch | {"agent_mask": torch.ones_like(batch["agent_mask"])}
    expected = validate(plain, everything, tmp_path)
    assert validate(masked, everything, tmp_path) == pytest.approx(expected, rel=1e-6)
    key = "val/local_transformer_loss"
    assert validate(masked, batch, tmp_path)[key] != pytest.approx(validate(plain, batch, tmp_path)[key], rel=1e-4)


def test_mask_user_on_loss_without_a_mask_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs `agent_mask`"):
        validate(build_model(Ours, **MULTI_TURN, mask_user_on_loss=True), make_batch(), tmp_path)


def scripted(model, eos_steps):
    """`model` says code 7, except for an EOS at each of `eos_steps`. Every row must start speaking at once."""
    steps = itertools.count()

    def logits(_, __, output):
        if output.dim() > 2:  # Not a generated step.
            return output
        token = model.audio_eos_id if next(steps) in eos_steps else 7
        return 100 * one_hot(torch.full((len(output), 2), token), output.shape[1] // 2).flatten(1).float()

    model.final_proj.register_forward_hook(logits)
    return model.eval(), conversation(model) | {"context_audio_codes_lens": torch.tensor([8, 8])}


def silence_of(model):
    return model._codec_helper.audio_to_codes(torch.zeros(1, 40 * HOP), torch.tensor([40 * HOP]))[0][:, :, [20]]


def test_a_reply_starts_where_the_mask_does_and_lasts_until_the_models_own_eos():
    model, batch = scripted(build_model(Ours, generated_steps=40, **MULTI_TURN), eos_steps=(1, 5, 6, 14))
    output = model.infer_batch(batch, temperature=0.0)
    assert output.predicted_codes_lens.tolist() == [14, 5]  # Each row ends with its last reply.
    speaking = torch.tensor([step in (3, 4, *range(8, 14)) for step in range(14)])
    assert torch.equal(output.predicted_codes[:1], torch.where(speaking, 7, silence_of(model)))


def test_a_row_in_which_the_agent_never_speaks_is_silent_for_its_length():
    model, batch = scripted(build_model(Ours, generated_steps=40, **MULTI_TURN), eos_steps=())
    output = model.infer_batch(batch | {"agent_mask": torch.zeros(2, 24)}, temperature=0.0)
    assert output.predicted_codes_lens.tolist() == [24, 23]
    assert torch.equal(output.predicted_codes[:1], silence_of(model).expand(-1, -1, 24))


def test_a_model_saved_before_turns_had_ends_is_silenced_by_the_mask_until_it_trains_again(tmp_path):
    old = build_model(Ours, **MULTI_TURN)
    with open_dict(old.cfg):
        del old.cfg[ENDS_TURNS]
    old.save_to(str(tmp_path / "old.nemo"))
    model, batch = scripted(Ours.restore_from(str(tmp_path / "old.nemo"), map_location="cpu"), eos_steps=())
    codes = model.infer_batch(batch, 20, temperature=0.0).predicted_codes
    assert torch.equal(codes, torch.where(batch["agent_mask"][:, None, :20], 7, silence_of(model)))
    make_trainer(tmp_path).fit(model.train(), loader([batch]))
    model.save_to(str(tmp_path / "new.nemo"))
    assert Ours.restore_from(str(tmp_path / "new.nemo"), return_config=True)[ENDS_TURNS]


@pytest.mark.parametrize(
    ("eos_steps", "callbacks", "ended", "steps"),
    [((), [], 0, 27 + 27), ((6, 11), [], 3, 9), ((6,), [ExactEvaluation], 2, 3 + 22 + 3)],
)
def test_validation_says_how_many_replies_ended_and_how_long_they_were(tmp_path, eos_steps, callbacks, ended, steps):
    model, batch = scripted(build_model(Ours, run_val_inference=True, **MULTI_TURN), eos_steps)  # For 6 + 24 steps.
    model.cfg[ENDS_TURNS] = False  # Validation does not spare an older model.
    trainer = make_trainer(tmp_path, callbacks=[callback() for callback in callbacks])
    (metrics,) = trainer.validate(model, loader([batch]), verbose=False)
    assert (metrics["val/replies_ended"], metrics["val/reply_length_ratio"]) == pytest.approx((ended / 3, steps / 9))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.slow
@on_second_device
def test_conversations_train_in_low_precision(device, tmp_path, precision):
    losses = {}
    for name in ("32-true", precision):
        model, witness = build_model(Ours, **MULTI_TURN, mask_user_on_loss=True), Witness()
        trainer_on(device, tmp_path, name, callbacks=[witness]).fit(model, loader([conversation(model)]))
        losses[name] = witness.losses
    assert losses[precision] == pytest.approx(losses["32-true"], rel=0.02)


def test_a_single_turn_model_ignores_user_turns_as_stock_does(tmp_path):
    batch = with_user_turns(make_batch())
    assert validate(build_model(Ours), batch, tmp_path) == validate(build_model(), batch, tmp_path)


def test_do_tts_refuses_user_audio_that_it_cannot_use(tmp_path):
    soundfile.write(tmp_path / "click.wav", [0.0] * 10, 16_000)
    with pytest.raises(InputError, match="needs a model trained with"):
        build_model(Ours).do_tts("hi", user_audio_file_path=tmp_path / "click.wav")
    with pytest.raises(InputError, match=r"click\.wav is shorter than one step"):
        build_model(Ours, **MULTI_TURN).do_tts("hi", user_audio_file_path=tmp_path / "click.wav")
