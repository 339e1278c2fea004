"""Recognise handwritten digits from their pixels in a line, by a 1-D convolution and an LSTM.

The digits are those of digits.py. Each is cut after its last stroke, so their lengths differ.
Install from a clone with: pip install ".[examples]"
"""

import argparse

import numpy as np
from digits import Samples, accuracy, load_samples

import tfconv as tc
from tfconv import nn, train

STRIDE = 4


def as_sequences(samples: Samples) -> Samples:
    pixels = samples["image"].reshape(len(samples["image"]), -1, 1)
    lengths = pixels.shape[1] - np.argmax(pixels[:, ::-1, 0] > 0, axis=1)
    return {"pixels": pixels, "length": lengths, "digit": samples["digit"]}


class Reader(nn.Layer):
    def __init__(self, seed: int) -> None:
        super().__init__(seed=seed)
        self.strokes = nn.Convolution(48, 16, "relu", strides=STRIDE, padding="SAME")
        self.memory = nn.LSTM(64, bidirectional=True, return_sequences=False)
        self.head = nn.Sequential([nn.Dropout(0.3), nn.Dense(10)])

    def forward(self, x: tc.Tensor, training: bool, length: tc.Tensor) -> tc.Tensor:
        summary = self.memory(self.strokes(x), training, lengths=-(-length // STRIDE))
        return self.head(summary, training)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs

    pixels = tc.placeholder("float32", [None, None, 1], name="pixels")
    length, digit = (tc.placeholder("int64", [None], name) for name in ("length", "digit"))
    logits = Reader(seed=0)(pixels, training=True, length=length)
    graph = train.TrainingGraph(
        [pixels, length],
        {"accuracy": accuracy(logits, digit)},
        labels=digit,
        loss=train.losses.softmax_cross_entropy(logits, digit, label_smoothing=0.1),
        optimizer=train.Adam(5e-3, clip_global_norm=1),
    )
    samples, held_out = map(as_sequences, load_samples())
    graph.fit(samples, epochs)
    print(f"held-out accuracy {graph.predict(held_out)['accuracy']:.1%}")


if __name__ == "__main__":
    main()
