"""Training: losses, optimizers, checkpoints, and the graph that ties them together."""

from tfconv.storage import InvalidFileError
from tfconv.train import losses
from tfconv.train.checkpoints import load_checkpoint, save_checkpoint
from tfconv.train.graph import LayerGradients, TrainingGraph
from tfconv.train.optimizers import SGD, Adam, AdamW, Optimizer, RMSProp

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "InvalidFileError",
    "LayerGradients",
    "Optimizer",
    "RMSProp",
    "TrainingGraph",
    "load_checkpoint",
    "losses",
    "save_checkpoint",
]
