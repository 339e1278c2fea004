"""Smooths a volume that is larger than memory, from one Zarr store into another."""

import argparse
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
from dask.diagnostics import ProgressBar

import tfconv as tc
from tfconv import distributed

CHUNK = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="a 3-D Zarr array; by default, a made-up one")
    parser.add_argument("--target", default="smoothed.zarr", help="a store that does not exist yet")
    parser.add_argument("--slices", type=int, default=8192, help="of 512 x 512, if it is made up")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ProgressBar():
        source = arguments.source or made_up(Path(folder, "volume.zarr"), arguments.slices)
        volume, start = da.from_zarr(source), time.perf_counter()
        smoothed(volume).to_zarr(arguments.target)
    seconds = time.perf_counter() - start
    print(f"Smoothed {volume.nbytes / 1e9:.1f} GB into {arguments.target} in {seconds:.0f} s.")


def smoothed(volume: da.Array) -> da.Array:
    """By the mean over a ball of 7 x 7 x 7 cells."""
    ball = np.linalg.norm(np.indices([7] * 3) - 3, axis=0) <= 3.5
    x = tc.placeholder("float32", [None] * 3)
    weights = (ball / ball.sum())[..., None, None]
    y = tc.conv3D(x[None, ..., None], weights, padding="SAME", boundary="symmetric")
    return distributed.evaluate(y[0, ..., 0], {x: volume})


def made_up(path: Path, slices: int) -> Path:
    """Blocks of even brightness, which take little room on disk."""
    z, y, x = (da.arange(n, chunks=CHUNK, dtype="int16") // 50 for n in (slices, 512, 512))
    ((z[:, None, None] + y[:, None] + x) % 2).astype("float32").to_zarr(path)
    return path


if __name__ == "__main__":
    main()
