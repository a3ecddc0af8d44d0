"""A model that learns nothing and remembers its batches, for runs that must be quick."""

from types import SimpleNamespace

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader, Dataset, IterableDataset


class Utterances(Dataset):
    """Indices, with durations where NeMo's datasets keep them."""

    def __init__(self, count):
        self.collection = [SimpleNamespace(duration=1 + index * 7 % 11 / 4) for index in range(count)]

    def __len__(self):
        return len(self.collection)

    def __getitem__(self, index):
        return index


class Endless(IterableDataset):
    """Goes on from where the last pass stopped, as NeMo's lhotse streams do."""

    last = 0

    def __iter__(self):
        while True:
            self.last += 1
            yield self.last


class Remembering(pl.LightningModule):
    """`steps` has the epoch and the batches of each optimizer step. It is saved with the weights that they made."""

    def __init__(self, make_loader):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make_loader, self.steps, self.accumulated = make_loader, [], []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return DataLoader([0, 1])

    def training_step(self, batch, batch_idx):
        self.accumulated.append(batch.tolist())
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.steps.append((self.current_epoch, self.accumulated))
        self.accumulated = []

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps"] = list(self.steps)

    def on_load_checkpoint(self, checkpoint):
        self.steps = checkpoint["steps"]

    @property
    def batches(self):
        return [batch for _, batches in self.steps for batch in batches]


class OnDevice(SingleDeviceStrategy):
    def setup_environment(self):
        """The CPU accelerator would refuse the device."""
