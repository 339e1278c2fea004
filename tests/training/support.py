"""A small classifier with every kind of state."""

from typing import NamedTuple

import numpy as np

import tfconv as tc
from tfconv import nn, train


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def batch(seed=0, size=8):
    return {"image": normal(size, 6, 6, 2, seed=seed), "digit": np.arange(seed, seed + size) % 3}


class Classifier(NamedTuple):
    model: nn.Sequential
    image: tc.Tensor
    digit: tc.Tensor
    logits: tc.Tensor
    loss: tc.Tensor

    @classmethod
    def build(cls, seed=0, hidden=8):
        layers = [nn.Convolution(4, 3, name="conv"), nn.BatchNorm(name="norm"), tc.relu, nn.flatten]
        layers += [nn.Dropout(0.25), nn.Dense(hidden, "tanh"), nn.Dense(3, name="head")]
        model = nn.Sequential(layers, seed=seed)
        image = tc.placeholder("float32", [None, 6, 6, 2], name="image")
        digit = tc.placeholder("int64", [None], name="digit")
        logits = model(image, training=True)
        return cls(model, image, digit, logits, train.losses.softmax_cross_entropy(logits, digit))

    def graph(self, optimizer=None, **options):
        return train.TrainingGraph(
            self.image, {"logits": self.logits}, labels=self.digit, loss=self.loss,
            optimizer=optimizer, **options,
        )  # fmt: skip

    def feeds(self, seed=0):
        return dict(zip((self.image, self.digit), batch(seed).values(), strict=True))


def assert_same(first, second, tolerance=0):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], tolerance, tolerance, err_msg=name)
