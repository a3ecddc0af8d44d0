"""The inputs that belong to the stored files."""

import torch

from tests.support.tiny_emtts import make_batch, with_user_turns


def dialogue_batch():
    """The batch on which release 1 gave `multi_turn_loss`."""
    return with_user_turns(make_batch()) | {"agent_mask": (torch.arange(12) >= 5).expand(2, -1)}


class ResumableRange:
    """A loader with a `state_dict`. `v2/prefetcher.pickle` holds one, under this name."""

    def __init__(self, stop):
        self.done, self.stop = 0, stop

    def __iter__(self):
        while self.done < self.stop:
            self.done += 1
            yield self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]
