"""A subclass of the real model that behaves as the source on NeMo's main branch does, where that differs for us.

It is written from a reading of that source, which does not run on this NeMo.
"""

import importlib
import sys
from contextlib import contextmanager
from unittest import mock

import torch
from nemo.collections.tts import models
from nemo.utils.model_utils import import_class_by_path

import nemo_ext.tts
from nemo_ext.attributes import overridden
from tests.support.tiny_emtts import Stock


class NemosOwnReaderError(Exception):
    pass


class MainBranch(Stock):
    def __init__(self, cfg, trainer=None):
        super().__init__(cfg, trainer)
        if cfg.get("use_multiturn_dataset"):  # The token that ends a turn.
            self.text_embedding = torch.nn.Embedding(self.text_embedding.num_embeddings + 1, cfg.embedding_dim)
            self.decoder.set_input_embeddings(self.text_embedding)

    def get_lhotse_dataloader(self, dataset_cfg, mode="train"):
        if self.cfg.get("use_multiturn_dataset"):
            raise NemosOwnReaderError
        return super().get_lhotse_dataloader(dataset_cfg, mode)

    def validation_step(self, batch, batch_idx):
        self.agent_mask = batch["agent_mask"] if self.cfg.get("use_multiturn_dataset") else None
        return super().validation_step(batch, batch_idx)

    def process_batch(self, *args, task=None, agent_mask=None, user_audio_embedded=None, **kwargs):
        """Stock's, but calling the smaller methods as the main branch does."""
        text, audio, loss = (
            self.prepare_text_channel_embeddings,
            self.prepare_audio_channel_embeddings,
            self.compute_loss,
        )
        mask = getattr(self, "agent_mask", None) if self.cfg.get("mask_user_on_loss") else None

        def four_of_five(**given):
            channel, lengths, targets, target_lengths, _ = audio(**given, speech_eos_mask=None, agent_mask=mask)
            return channel, lengths, targets, target_lengths

        with (
            overridden(self, "prepare_text_channel_embeddings", lambda **given: text(**given, is_multiturn=False)),
            overridden(self, "prepare_audio_channel_embeddings", four_of_five),
            overridden(self, "compute_loss", lambda *given: loss(*given, agent_mask_target=mask)),
        ):
            return super().process_batch(*args, **kwargs)

    def prepare_text_channel_embeddings(self, *args, is_multiturn=False, **kwargs):
        return super().prepare_text_channel_embeddings(*args, **kwargs)

    def prepare_audio_channel_embeddings(self, *args, speech_eos_mask=None, agent_mask=None, **kwargs):
        return *super().prepare_audio_channel_embeddings(*args, **kwargs), agent_mask

    def compute_loss(self, logits, audio_codes, audio_codes_lens, agent_mask_target=None):
        loss, length_mask = super().compute_loss(logits, audio_codes, audio_codes_lens)
        if agent_mask_target is not None:
            kept = length_mask[:, 0] & agent_mask_target
            loss, _ = super().compute_loss(
                logits[kept][None], audio_codes.transpose(0, 1)[:, kept][None], kept.sum()[None]
            )
        return loss, length_mask


@contextmanager
def our_class_on_the_main_branch():
    """`OffloadedEasyMagpieTTSModel`, imported anew as if `MainBranch` were NeMo's class."""

    def ours():
        return [name for name in sys.modules if f"{name}.".startswith("nemo_ext.tts.")]

    before = {name: sys.modules.pop(name) for name in ours()}
    import_class_by_path.cache_clear()
    try:
        with mock.patch.object(models, "EasyMagpieTTSModel", MainBranch), mock.patch.object(nemo_ext, "tts"):
            yield importlib.import_module("nemo_ext.tts.model").OffloadedEasyMagpieTTSModel
    finally:
        for name in ours():
            del sys.modules[name]
        sys.modules.update(before)
        import_class_by_path.cache_clear()
