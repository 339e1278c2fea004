"""Put a photograph out of focus, then restore it with conv2D and its adjoint (Richardson-Lucy).

The default photograph is NASA's public-domain portrait of astronaut Eileen Collins, which
scikit-image ships. Install it and Pillow from a clone with: pip install ".[examples]"
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from skimage import data

import tfconv as tc


def to_planes(picture: Image.Image) -> np.ndarray:
    """The colours as a batch of one-channel images, [3, height, width, 1]."""
    pixels = np.asarray(picture.convert("RGB"), "float32")
    return np.moveaxis(pixels, -1, 0)[..., np.newaxis]


def to_picture(planes: np.ndarray) -> Image.Image:
    pixels = np.moveaxis(planes[..., 0], 0, -1)
    return Image.fromarray(pixels.round().clip(0, 255).astype("uint8"))


def defocus_filter(radius: int) -> np.ndarray:
    """The disc that a lens out of focus spreads each point over, as [height, width, 1, 1]."""
    rows, columns = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disc = np.hypot(rows, columns) <= radius
    return (disc / disc.sum()).astype("float32")[..., np.newaxis, np.newaxis]


def deblur(blurred: np.ndarray, lens: np.ndarray, iterations: int) -> np.ndarray:
    """Estimate the scene whose blur is `blurred`."""
    # Light from just outside the frame is blurred into it. Solving for that margin too keeps the
    # borders from ringing.
    margin = len(lens) // 2
    scene = np.pad(blurred, [(0, 0), (margin, margin), (margin, margin), (0, 0)], mode="edge")
    blur = tc.jit(lambda image: tc.conv2D(image, lens))
    adjoint = tc.jit(lambda image: tc.conv2DBackpropInput(scene.shape, lens, image))

    tiny = 1e-6  # Black regions, and the margin's corners that no disc reaches, would give 0 / 0.
    coverage = adjoint(np.ones_like(blurred)) + tiny
    for _ in range(iterations):
        scene *= adjoint(blurred / (blur(scene) + tiny)) / coverage
    return scene[:, margin:-margin, margin:-margin]


def peak_signal_to_noise(picture: Image.Image, truth: Image.Image) -> float:
    mean_square = np.mean((to_planes(picture) - to_planes(truth)) ** 2)
    return float(10 * np.log10(255**2 / mean_square)) if mean_square else np.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="your own picture")
    parser.add_argument("--already-blurred", action="store_true", help="restore it as it is")
    parser.add_argument("--radius", type=int, default=6, help="of the blur, in pixels")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("deblurred"), help="a folder")
    options = parser.parse_args()
    radius = options.radius
    try:
        original = (
            ImageOps.exif_transpose(Image.open(options.picture))
            if options.picture
            else Image.fromarray(data.astronaut())
        )
    except OSError as error:
        parser.error(str(error))
    if not 0 < 2 * radius < min(original.size):
        parser.error("--radius must be positive and under half the picture's shorter side")

    lens = defocus_filter(radius)
    if options.already_blurred:
        before = original
    else:
        before = to_picture(tc.evaluate(tc.conv2D(to_planes(original), lens)))
    after = to_picture(deblur(to_planes(before), lens, options.iterations))

    options.output.mkdir(parents=True, exist_ok=True)
    for name, picture in {"before.png": before, "after.png": after}.items():
        picture.convert("RGB").save(options.output / name)
        print(f"Saved {options.output / name}")
        if not options.already_blurred:
            quality = peak_signal_to_noise(picture, ImageOps.crop(original, radius))
            print(f"  peak signal-to-noise ratio: {quality:.1f} dB")


if __name__ == "__main__":
    main()
