"""Restores a blurred, noisy photograph with SciPy's least-squares solver."""

import numpy as np
from PIL import Image
from scipy.sparse.linalg import lsqr
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from tfconv.interop.scipy import convolution_operator

NOISE = 0.003


def main() -> None:
    sharp, shake = data.camera() / 255, np.eye(15) / 15
    blur = convolution_operator(
        filter=shake, input_shape=sharp.shape, mode="same", boundary="symmetric"
    )
    blurred = blur @ sharp.ravel() + np.random.default_rng(0).normal(0, NOISE, sharp.size)
    # Stopping early keeps the solver from fitting the noise.
    restored = lsqr(blur, blurred, iter_lim=30)[0]

    pictures = [each.reshape(sharp.shape).clip(0, 1) for each in (blurred, restored)]
    before, after = (peak_signal_noise_ratio(sharp, each) for each in pictures)
    Image.fromarray(np.uint8(np.hstack(pictures) * 255)).save("deconvolved.png")
    print(f"PSNR: {before:.1f} dB blurred, {after:.1f} dB restored. Wrote deconvolved.png.")


if __name__ == "__main__":
    main()
