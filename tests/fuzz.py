"""Random graphs on the CPU engine beside the NumPy engine: `python -m tests.fuzz FIRST COUNT`."""

import functools
import sys

import ml_dtypes
import numpy as np

import tfconv as tc
from tests.cpu.forcing import ALGORITHMS, forced_session
from tests.lowering.test_random_graphs import check as check_network
from tfconv.lowering import rewrites

# Each dtype's tolerance, as a share of the largest sum of magnitudes.
TOLERANCES = {
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), 0),
    **dict.fromkeys(("float32", "complex64"), 2e-5),
    **dict.fromkeys(("float64", "complex128"), 1e-12),
    "float16": 2e-3,
    ml_dtypes.bfloat16: 2e-2,
}
VIEWS = (
    np.asarray,
    np.asfortranarray,
    lambda a: a[::-1].copy()[::-1],
    lambda a: np.repeat(a, 2, -1)[..., ::2],
    lambda a: np.broadcast_to(a[:1], a.shape),
    lambda a: a if a.dtype.kind == "V" else a.astype(a.dtype.newbyteorder()),
    lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
)


@functools.cache
def session_for(algorithm, threads):
    if algorithm in ("auto", "direct"):
        return tc.Session(threads=threads, algorithm=algorithm)
    return forced_session(algorithm, threads=threads)


class RandomLayer:
    """One primitive of any geometry and dtype, on views, and maybe with ops fused after it."""

    def __init__(self, random):
        self.random, pick = random, self.pick
        self.dtype = np.dtype(pick(*TOLERANCES, *["float32"] * 6, *["float64"] * 2))
        rank = pick(1, 1, 2, 2, 2, 2, 3, 4)
        groups, inputs, outputs = pick(
            (1, 1, 1), (1, pick(1, 2, 3), pick(1, 5, 16)), (pick(3, 8, 21), 1, pick(1, 1, 2)),
            (pick(1, 1, 2), pick(4, 7, 18, 33), pick(2, 8, 19, 32, 45)),
        )  # fmt: skip
        longest = {1: 40, 2: 9, 3: 4, 4: 3}[rank] if inputs * outputs < 20 else 4 - (rank > 2)
        taps = random.integers(1, longest + 1, rank)
        self.options = {
            "strides": pick(1, 1, random.integers(1, 4, rank)),
            "dilations": pick(1, 1, 1, random.integers(1, 3, rank)),
            "padding": pick("SAME", "VALID", "CAUSAL", "FULL", random.integers(0, 4, (rank, 2))),
            "data_format": pick(*tc.DataFormat),
        }
        if not isinstance(padding := self.options["padding"], str) or padding != "VALID":
            self.options["boundary"] = pick(*["constant"] * 9, "reflect", "edge", "wrap")
        extents = (taps - 1) * self.options["dilations"] + 1
        extents += random.integers(0, {1: 300, 2: 30, 3: 7, 4: 3}[rank], rank)
        layout = self.options["data_format"]
        self.x = self.array(layout.join(pick(1, 2, 3, 4), extents, groups * inputs))
        self.w = self.array((*taps, inputs, groups * outputs))
        self.dy = self.array(tc.conv(self.x, self.w, **self.options).shape)
        self.primitive, self.is_fused = pick(0, 1, 2), self.dtype.kind == "f" and pick(True, False)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def array(self, shape):
        if self.dtype.kind in "iu":
            values = self.random.integers(-(2**31), 2**31, shape)
        else:
            values = self.random.normal(size=(*shape, 2)) @ [1, 1j * (self.dtype.kind == "c") or 0]
        return self.pick(*VIEWS)(values.astype(self.dtype))

    def result(self, x, w, dy):
        y = (
            lambda: tc.conv(x, w, **self.options),
            lambda: tc.conv_backprop_input(self.x.shape, w, dy, **self.options),
            lambda: tc.conv_backprop_filter(x, self.w.shape, dy, **self.options),
        )[self.primitive]()
        return tc.relu(y + (dy, x, w)[self.primitive]) if self.is_fused else y

    def check(self, session):
        arrays = self.x, self.w, self.dy
        fed = [tc.placeholder(self.dtype, array.shape) for array in arrays]
        y = self.result(fed[0], self.pick(fed[1], self.w), fed[2])
        reference, feeds = tc.Session("numpy"), dict(zip(fed, arrays, strict=True))
        actual, expected = session.run(y, feeds), reference.run(y, feeds)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if tolerance := next(t for dtype, t in TOLERANCES.items() if dtype == self.dtype):
            wide = [each.astype("complex128") for each in (actual, expected)]
            magnitudes = (np.abs(array.astype("complex128")) for array in arrays)
            scale = reference.run(self.result(*magnitudes)).max(initial=0)
            np.testing.assert_allclose(*wide, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(seed):
    random = np.random.default_rng(seed)
    algorithm = str(random.choice([*["auto"] * 5, "direct", *ALGORITHMS]))
    session = session_for(algorithm, int(random.choice([1, 2, 3, 7])))
    if seed % 10 == 0:
        check_network(session, rewrites.OPTIONAL, seed, 1 + seed // 10 % 8)
    else:
        RandomLayer(random).check(session)


def main(first, count):
    failures = 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
        if (seed + 1) % 500 == 0:
            print(f"{seed + 1 - first} graphs, {failures} failures", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
