"""A user's data sets and module, which know nothing of selftaught beyond `feed_back`."""

import random

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import Dataset


class Points(Dataset):
    """A line's points, with noise from each of the three global generators. The last item says which one it is."""

    def __init__(self, first: int = 0, size: int = 10, slope: float = 1.0):
        self.first, self.size, self.slope = first, size, slope

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = torch.tensor([index / self.size, np.random.rand() / 9, random.random() / 9]).float() + torch.rand(3) / 9
        return x, self.slope * x[0], self.first + index


def sources(size=10):
    return {"a": Points(0, size), "b": Points(100, size + 3, 2.0), "c": Points(200, size - 3, -1.0)}


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.ModuleList(
            [nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)), nn.Linear(8, 1)]
        )

    def forward(self, x):
        return self.layers[1](self.layers[0](x))[:, 0]

    def example_losses(self, batch):
        return (self(batch[0]) - batch[1]).square()

    def training_step(self, batch, batch_idx):
        losses = self.example_losses(batch)
        self.speak(losses)
        return losses.mean()

    def speak(self, losses):
        self.trainer.datamodule.feed_back(losses)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.example_losses(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class LayeredNet(Net):
    def layers_to_shard(self):
        return list(self.layers)


class Seen(Callback):
    """Each batch's examples, and the figures after it."""

    def __init__(self):
        self.examples, self.figures = [], []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.examples.append(batch[2].tolist())
        self.figures.append({name: float(value) for name, value in trainer.callback_metrics.items()})
