"""Run a convolution layer and both its gradients, and show the plan and the speed reached."""

import argparse
import timeit
from pathlib import Path

import numpy as np

import tfconv as tc

TAPS = 3
OUT_CHANNELS = 64


def load_images(path: Path) -> np.ndarray:
    """The array in a .npy file as float32 [batch, height, width, channels]."""
    array = np.load(path).astype("float32", casting="same_kind")
    missing_axes = {2: (0, 3), 3: (0,), 4: ()}
    if array.ndim not in missing_axes or array.size == 0:
        raise ValueError(f"expected a non-empty array with 2, 3 or 4 axes, not shape {array.shape}")
    return np.expand_dims(array, missing_axes[array.ndim])


def inner_product(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.sum(a * b, dtype="float64"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images",
        nargs="?",
        type=Path,
        help="a .npy file shaped [H, W], [H, W, C] or [N, H, W, C] (default: random data)",
    )
    path = parser.parse_args().images
    random = np.random.default_rng(0)
    try:
        images = load_images(path) if path else random.standard_normal((8, 56, 56, 64), "float32")
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{path}: {error}")
    channels = images.shape[-1]
    weights = random.standard_normal((TAPS, TAPS, channels, OUT_CHANNELS), "float32")

    # Composing ops computes nothing. With y as out_backprop, these are the gradients of sum(y²)/2.
    x = tc.placeholder("float32", [None, None, None, channels], name="images")
    y = tc.conv2D(x, weights, padding="SAME")
    dx = tc.conv2DBackpropInput(tc.shape(x), weights, y, padding="SAME")
    dw = tc.conv2DBackpropFilter(x, weights.shape, y, padding="SAME")

    with tc.Session() as session:
        print(session.explain([y, dx, dw], {x: images}))
        step = session.compile([y, dx, dw], [x])
        output, input_gradient, filter_gradient = step(images)
        seconds = float(np.median(timeit.repeat(lambda: step(images), number=1, repeat=9)))

    print(f"\ninput {images.shape} -> output {output.shape}")
    print("The gradients are exact adjoints, so these agree:")
    print(f"  <y, y>  = {inner_product(output, output):.6e}")
    print(f"  <x, dx> = {inner_product(images, input_gradient):.6e}")
    print(f"  <w, dw> = {inner_product(weights, filter_gradient):.6e}")

    flops_per_pass = 2 * output.size * TAPS * TAPS * channels
    rate = 3 * flops_per_pass / seconds / 1e9
    print(f"All three passes: {seconds * 1e3:.2f} ms, {rate:.1f} GFLOP/s counted as plain sums")


if __name__ == "__main__":
    main()
