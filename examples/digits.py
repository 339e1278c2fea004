"""Train a small convolutional network on handwritten digits, and plot how it learns.

The 1,797 digits of 8 by 8 pixels are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning
Repository, as scikit-learn ships them. Install from a clone with: pip install ".[examples]"
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import tfconv as tc
from tfconv import nn, train

HELD_OUT_SHARE = 0.25

Samples = dict[str, np.ndarray]


def load_samples() -> tuple[Samples, Samples]:
    """Those to train on, and those that are held out."""
    digits = load_digits()
    samples = {"image": digits.images[..., np.newaxis] / 16, "digit": digits.target}
    order = np.random.default_rng(0).permutation(len(digits.target))
    held_out, others = np.split(order, [int(HELD_OUT_SHARE * len(order))])
    return tuple({name: a[rows] for name, a in samples.items()} for rows in (others, held_out))


def block(features: int) -> nn.Layer:
    return nn.Sequential(
        [nn.Convolution(features, 3, padding="SAME", bias=False), nn.BatchNorm(), tc.relu]
    )


def accuracy(logits: tc.Tensor, labels: tc.Tensor) -> tc.Tensor:
    """The share of the samples whose own class is the likeliest."""
    own = tc.equal(labels[:, None], np.arange(logits.shape[-1]))
    rivals = tc.reduce_max(tc.where(own, -np.inf, logits), axis=1)
    return tc.reduce_mean(tc.reduce_sum(tc.where(own, logits, 0), axis=1) > rivals)


def plot(history: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for prefix, label in (("", "training"), ("validation_", "held out")):
            values = history[prefix + name]
            axes.plot(range(1, len(values) + 1), values, label=label)
        axes.set(xlabel="epoch", ylabel=name)
        axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("digits.png"))
    arguments = parser.parse_args()

    pool = functools.partial(tc.max_pool, ksize=2)
    model = nn.Sequential(
        [block(32), block(32), pool, block(64), nn.flatten, nn.Dropout(0.3), nn.Dense(10)], seed=0
    )
    image = tc.placeholder("float32", [None, 8, 8, 1], name="image")
    digit = tc.placeholder("int64", [None], name="digit")
    logits = model(image, training=True)
    graph = train.TrainingGraph(
        image,
        {"accuracy": accuracy(logits, digit)},
        labels=digit,
        loss=train.losses.softmax_cross_entropy(logits, digit, label_smoothing=0.1),
        optimizer=train.AdamW(lambda steps: 3e-3 * 0.997 ** tc.cast(steps, "float64")),
    )
    samples, held_out = load_samples()
    history = graph.fit(samples, arguments.epochs, validation=held_out)
    plot(history, arguments.plot)
    print(f"held-out accuracy {history['validation_accuracy'][-1]:.1%}; curves in {arguments.plot}")


if __name__ == "__main__":
    main()
