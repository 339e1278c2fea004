"""A training step in eager PyTorch."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from benchmarks.networks.pytorch import Module
from benchmarks.training.worker import LEARNING_RATE, MOMENTUM, Trainer


def _trainer(path: Path, batch: np.ndarray, labels: np.ndarray, channels_last: bool) -> Trainer:
    module, targets = Module(path, batch, channels_last), torch.tensor(labels)
    parameters = [each.requires_grad_() for each in module.parameters]
    optimizer = torch.optim.SGD(parameters, LEARNING_RATE, MOMENTUM, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.enable_grad():
            functional.cross_entropy(module(), targets).backward()
        optimizer.step()

    return Trainer(step, lambda: np.asarray(parameters[0].grad))


VARIANTS = {
    "channels last": functools.partial(_trainer, channels_last=True),
    "channels first": functools.partial(_trainer, channels_last=False),
}
