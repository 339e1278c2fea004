"""Give an ONNX model a new head, fine-tune it, and save it as ONNX again.

It first makes such a model: a network that knows the digits 0 to 4. The fine-tuned one tells 5 to 9
apart. The digits are those of digits.py. Install from a clone with: pip install ".[examples,onnx]"
"""

import argparse
from pathlib import Path

import numpy as np
from digits import Samples, accuracy, load_samples

import tfconv as tc
from tfconv import nn, train
from tfconv.interop import onnx

CLASSES = 5


def five_digits(first: int) -> list[Samples]:
    """To train on and held out, with the classes numbered from 0."""
    chosen = []
    for samples in load_samples():
        rows = np.isin(samples["digit"], range(first, first + CLASSES))
        chosen.append({"image": samples["image"][rows], "digit": samples["digit"][rows] - first})
    return chosen


def classifier(image: tc.Tensor, logits: tc.Tensor, rate: float, **options) -> train.TrainingGraph:
    digit = tc.placeholder("int64", [None], name="digit")
    return train.TrainingGraph(
        {"image": image},
        {"logits": logits, "accuracy": accuracy(logits, digit)},
        labels=digit,
        loss=train.losses.softmax_cross_entropy(logits, digit),
        optimizer=train.Adam(rate),
        **options,
    )


def pretrain(path: Path) -> None:
    image = tc.placeholder("float32", [None, 8, 8, 1], name="image")
    layers = [nn.Convolution(16, 3, "relu"), nn.Convolution(32, 3, "relu"), nn.flatten]
    features = nn.Sequential(layers, seed=0)(image)
    logits = nn.Dense(CLASSES, seed=1)(features)
    graph = classifier(image, logits, 3e-3)
    graph.fit(five_digits(0)[0], epochs=5)
    onnx.save(path, image, {"features": features, "logits": logits}, graph.session)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("fine-tuned"), help="a folder")
    folder = parser.parse_args().output
    folder.mkdir(exist_ok=True)
    pretrain(folder / "before.onnx")

    model = onnx.load(folder / "before.onnx", trainable=True)
    image, head = model.inputs["image"], nn.Dense(CLASSES, name="head", seed=2)
    logits = head(model.tensors["features"])
    samples, held_out = five_digits(CLASSES)
    # The head learns alone at first, so that its early errors do not undo the features.
    graph = classifier(image, logits, 1e-2, frozen=model.variables)
    graph.fit(samples, epochs=3)
    graph = classifier(image, logits, 2e-3, session=graph.session)
    graph.fit(samples, epochs=8)

    onnx.save(folder / "after.onnx", {"image": image}, {"logits": logits}, graph.session)
    results = graph.predict(held_out)
    np.savez(folder / "held_out.npz", image=held_out["image"], logits=results["logits"])
    print(f"held-out accuracy {results['accuracy']:.1%}; saved {folder / 'after.onnx'}")


if __name__ == "__main__":
    main()
