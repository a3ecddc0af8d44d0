"""The character-aware encoder, run once on each distinct token."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nemo_ext.tts.lean.transformer import CausalPass
from nemo_ext.tts.timeline import within


@dataclass(frozen=True)
class CharEmbeddings:
    """The encoder's output for a set of tokens. It sees one token's characters at a time, so a lookup is exact."""

    tokens: Tensor  # Sorted, [count].
    embeddings: Tensor  # [count, width]

    @classmethod
    def of(cls, encoder: Any, tokens: Iterable[int], device: torch.device) -> "CharEmbeddings":
        distinct = sorted(set(tokens))
        words = [encoder.subword_id_to_char_ids[token] for token in distinct]
        longest = max(map(len, words))
        padding = (encoder.vocab_size,) * longest
        rows = [(token, len(word), *(word + padding)[:longest]) for token, word in zip(distinct, words, strict=True)]
        table = torch.tensor(rows).to(device, non_blocking=True)
        lengths, characters = table[:, 1], table[:, 2:]

        encoded = CausalPass(encoder.encoder)(encoder.embed_tokens(characters))
        means = (encoded * within(lengths, longest)[..., None]).sum(dim=1) / lengths[:, None]
        return cls(table[:, 0].contiguous(), means)

    def __getitem__(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(torch.searchsorted(self.tokens, tokens.long().contiguous()), self.embeddings)
