"""Times a 7×7×7 filter on a Dask array, beside dask-image and on one and two workers."""

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster
from dask_image import ndfilters

import tfconv as tc
from benchmarks import reference
from benchmarks.timing import time_once
from tfconv import distributed

WEIGHTS = np.random.default_rng(0).standard_normal((7, 7, 7), "float32")


def filtered(volume: da.Array) -> da.Array:
    x = tc.placeholder("float32", [None] * 3)
    flipped = WEIGHTS[::-1, ::-1, ::-1, None, None]
    y = tc.conv3D(x[None, ..., None], flipped, padding="SAME", boundary="symmetric")
    return distributed.evaluate(y[0, ..., 0], {x: volume})


def random(shape: tuple[int, ...], chunk: int) -> da.Array:
    return da.random.default_rng(1).random(shape, dtype="float32", chunks=chunk).persist()


def seconds(array: da.Array) -> float:
    return min(time_once(array.max().compute) for _ in range(3))


def main() -> None:
    volume = random((256, 256, 256), 128)
    ours, theirs = filtered(volume), ndfilters.convolve(volume, WEIGHTS)
    reference.check(ours[:99].compute(), theirs[:99].compute(), "float32")
    print(f"- 256³ in chunks of 128³: {seconds(ours):.3f} s; dask-image {seconds(theirs):.2f} s.")
    for count in (1, 2):
        with LocalCluster(n_workers=count, threads_per_worker=1) as cluster, Client(cluster):
            taken = seconds(filtered(random((2048, 256, 256), 256)))
        print(f"- 2048×256×256 in chunks of 256³, workers={count}: {taken:.2f} s.")


if __name__ == "__main__":
    main()
