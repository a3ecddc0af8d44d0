"""Transcribing the same audio under each set-up."""

import itertools
from typing import Any

import torch
from torch import Tensor

from nemo_ext.cli.audio import load_audio, name_of, valid_features
from nemo_ext.cli.clips import clips_of
from nemo_ext.cli.measuring.device import chosen_device
from nemo_ext.cli.profile.job import DEFAULT_BATCH_SIZE, Job
from nemo_ext.cli.profile.results import Profile, Setup
from nemo_ext.cli.profile.rounds import Swaps, run_rounds
from nemo_ext.cli.profile.step_clock import INFERENCE_PHASES, OTHER, PHASE_OF, StepClock, TimedSteps
from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import explained
from nemo_ext.replacements import REPLACEMENTS


def profile_inference(job: Job, *, steps: int, rounds: int) -> Profile:
    model: Any = job.model.eval()
    if not hasattr(model, "transcribe_generator"):
        raise InputError(f"{type(model).__name__} does not transcribe, so --inference cannot time it; leave that out.")
    batch_size = job.train_ds.get("batch_size") or DEFAULT_BATCH_SIZE
    audio = _audio(job, steps * batch_size)
    device = chosen_device("cpu" if job.trainer.get("accelerator") == "cpu" else None)
    model.to(device)
    swaps = Swaps(model, [row for row in REPLACEMENTS if PHASE_OF.get(row.attribute) in INFERENCE_PHASES])
    transcripts: dict[tuple[str, ...], list[object]] = {}

    def run(features: list[str], count: int = len(audio)) -> TimedSteps:
        clock = StepClock(device)
        with (
            explained(f"cannot transcribe with {job.origin}", "check model.decoding and the batch size"),
            swaps.using(features),
            clock.watching(model, inference=True),
        ):
            clock.enter(OTHER)
            hypotheses = model.eval().transcribe(audio[:count], batch_size=batch_size, verbose=False)
            clock.enter(None)
        transcripts[tuple(features)] = [_text(each) for each in hypotheses]
        return clock.result

    def rehearse(features: list[str], _: Setup) -> None:
        run(features)

    features = list(swaps.ours)
    run([], batch_size)
    run(features, batch_size)  # compiles our kernels
    setups = run_rounds(features, rehearse=rehearse, run=run, rounds=rounds, device=device)

    same = sum(old == new for old, new in zip(transcripts[()], transcripts[tuple(features)], strict=True))
    notes = [f"The transcript was stock's for {same} of {len(audio)} utterances."]
    first = torch.nn.utils.rnn.pad_sequence(audio[:batch_size], batch_first=True).to(device)
    lengths = torch.tensor([len(each) for each in audio[:batch_size]], device=device)
    notes += swaps.feature_difference({"input_signal": first, "length": lengths}, device)
    return Profile(setups, INFERENCE_PHASES, device, swaps.unsupported, notes)


def _audio(job: Job, count: int) -> list[Tensor]:
    channel = job.train_ds.get("channel_selector")
    if job.sample:
        named = [(name_of(each), load_audio(each, job.sample_rate, channel)) for each in job.sample[:count]]
    else:
        clips = itertools.islice(clips_of(job.speech, job.sample_rate, filtered=True), count)
        named = [(clip.name, clip.load()) for clip in clips]
    if not named:
        raise InputError(f"{job.speech.name} gives no utterance; check its filters.")
    for name, audio in named:
        valid_features(job.model.preprocessor, audio, name)
    return [audio for _, audio in named]


def _text(hypothesis: Any) -> object:
    """A beam search may give several for an utterance."""
    return (
        [_text(each) for each in hypothesis]
        if isinstance(hypothesis, list)
        else getattr(hypothesis, "text", hypothesis)
    )
