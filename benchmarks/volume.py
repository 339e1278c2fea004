"""Times a 7×7×7 filter on a Dask array, beside dask-image, by chunk size and on workers."""

import itertools

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster
from dask_image import ndfilters

import tfconv as tc
from benchmarks import reference
from benchmarks.report import Table, milliseconds, number
from benchmarks.timing import time_once
from tfconv import distributed

WEIGHTS = np.random.default_rng(0).standard_normal((7, 7, 7), "float32")


def graph() -> tuple[tc.Tensor, tc.Tensor]:
    x = tc.placeholder("float32", [None] * 3)
    flipped = WEIGHTS[::-1, ::-1, ::-1, None, None]
    y = tc.conv3D(x[None, ..., None], flipped, padding="SAME", boundary="symmetric")
    return x, y[0, ..., 0]


def filtered(volume: da.Array) -> da.Array:
    x, y = graph()
    return distributed.evaluate(y, {x: volume})


def random(shape: tuple[int, ...], chunk: int) -> da.Array:
    return da.random.default_rng(1).random(shape, dtype="float32", chunks=chunk).persist()


def seconds(array: da.Array, **options: str) -> float:
    return min(time_once(lambda: array.max().compute(**options)) for _ in range(3))


def halos() -> None:
    """On one thread, beside the same filter in one piece."""
    (x, y), whole = graph(), random((256, 256, 256), 256).compute()
    untiled = tc.Session(threads=1).compile(y, [x])
    alone = min(time_once(lambda: untiled(whole).max()) for _ in range(3))
    table = Table("Chunk", "Tasks", "Cells read", "ms", "vs untiled")
    for chunk in (32, 64, 128, 256):
        result = filtered(random(whole.shape, chunk))
        taken = seconds(result, scheduler="sync")
        read = (1 + (len(WEIGHTS) - 1) / chunk) ** 3
        ratios = number(read, "x"), milliseconds(taken), number(taken / alone, "x")
        table.row(f"{chunk}³", str(len(result.dask)), *ratios)


def sent(client: Client) -> int:
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def main() -> None:
    volume = random((256, 256, 256), 128)
    ours, theirs = filtered(volume), ndfilters.convolve(volume, WEIGHTS)
    reference.check(ours[:99].compute(), theirs[:99].compute(), "float32")
    print(f"- 256³ in chunks of 128³: {seconds(ours):.3f} s; dask-image {seconds(theirs):.2f} s.")
    for chunk, count in itertools.product((256, 384), (1, 2)):
        with (
            LocalCluster(n_workers=count, threads_per_worker=1) as cluster,
            Client(cluster) as client,
        ):
            result = filtered(random((8 * chunk, chunk, chunk), chunk))
            taken, before = seconds(result), sent(client)
            result.max().compute()
            moved = (sent(client) - before) / 1e6
        print(f"- 8 × {chunk}³ in a row, workers={count}: {taken:.2f} s, {moved:.1f} MB sent.")
    print()
    halos()


if __name__ == "__main__":
    main()
