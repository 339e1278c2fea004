"""Sessions whose planner takes a named algorithm wherever it can, on a machine of our choosing."""

from unittest import mock

import attrs
from hypothesis import strategies as st

import tfconv as tc
from tests.oracle import Layer
from tfconv.engines.correlation import with_rows_as_inputs
from tfconv.engines.cpu import CpuEngine
from tfconv.engines.cpu.algorithms import folding
from tfconv.engines.cpu.fourier.forward import ForwardBlocks
from tfconv.engines.cpu.fourier.gradient import GradientBlocks
from tfconv.engines.cpu.machine import Machine, host
from tfconv.engines.cpu.planner import Fft, Planner

FOLDING = "product and fold"
ALGORITHMS = ("direct", "direct along rows", "depthwise", FOLDING, "Winograd", "FFT")


def machines():
    """The variants that this CPU can run. LLVM splits vectors that are wider than its own."""
    here = host()
    found = {
        "host": here,
        # Small boxes and many parts, so that small layers cross every seam.
        "cramped": attrs.evolve(here, l2_bytes=16 << 10, cores=16),
        "avx512-shaped": attrs.evolve(here, vector_bytes=64, registers=32),
        "neon-shaped": attrs.evolve(here, vector_bytes=16, registers=32),
    }
    if here.is_x86:
        found["sse2"] = Machine.for_target(here.triple, "x86-64", "+sse2")
    if "+avx2" in here.features.split(","):
        found["avx2"] = Machine.for_target(here.triple, "haswell", "+avx,+avx2,+fma,+f16c")
    return found


def _in_small_blocks(blocks):
    """So that small layers cross the seams between blocks, of several groups each."""
    blocks.box = (*(min(count, 5) for count in blocks.box[:-1]), min(blocks.extents[-1], 2))
    blocks.lay_out()
    return blocks


@attrs.frozen(cache_hash=True)
class ForcedPlanner(Planner):
    algorithm: str
    pick: int

    def _chosen(self, candidates):
        candidates = list(candidates)
        named = [c for c in candidates if c.name.split(" F(")[0] == self.algorithm] or candidates[
            :1
        ]
        return [named[self.pick % len(named)]]

    def forward_candidates(self, c, *, constant_filter):
        return self._chosen(super().forward_candidates(c, constant_filter=constant_filter))

    def gradient_candidates(self, c):
        return self._chosen(super().gradient_candidates(c))

    def strips(self, phase, *, constant_filter):
        is_wanted = self.algorithm == "Winograd" and phase.correlation.inputs < 8
        is_wanted &= self.pick % 2 == 0
        return (is_wanted and with_rows_as_inputs(phase)) or [phase]

    def folded(self, transposed, phases, *, constant_filter):
        if self.algorithm != FOLDING or not folding.applies(transposed):
            return None
        return folding.Folding(transposed, self.team.machine).blocked(self.team.threads)

    def forward_fft(self, phases, *, constant_filter):
        if self.algorithm != "FFT" or min((phase.taps for phase in phases), default=1) == 1:
            return None
        blocks = (ForwardBlocks(p, self.team.machine, constant_filter=True) for p in phases)
        return Fft([_in_small_blocks(each.blocked(2)) for each in blocks], gain=4)

    def gradient_fft(self, exact):
        if self.algorithm != "FFT" or exact.taps == 1:
            return None
        return _in_small_blocks(GradientBlocks(exact, self.team.machine).blocked(2))


def forced_engine(algorithm, machine="host", threads=2, pick=0):
    engine = CpuEngine(threads, machine=machines()[machine])
    engine.planner = ForcedPlanner(engine.team, promise_of(algorithm) == "direct", algorithm, pick)
    return engine


def session_on(engine):
    with mock.patch("tfconv.session.create_engine", return_value=engine):
        return tc.Session()


def forced_session(*arguments, **keywords):
    return session_on(forced_engine(*arguments, **keywords))


def promise_of(algorithm):
    """The session setting whose error bound the algorithm has to keep."""
    return "auto" if algorithm in ("Winograd", "FFT") else "direct"


def suitable(algorithm, **fields):
    """A layer with channel counts that the algorithm takes, and that fill no vector evenly."""
    channels = {
        "direct along rows": {"in_channels": 2, "out_channels": 3},
        "depthwise": {"groups": 19},
        FOLDING: {"in_channels": 3, "out_channels": 21},
        "FFT": {"in_channels": 2},
    }.get(algorithm, {"in_channels": 11, "out_channels": 21})
    return Layer(**{"extents": (13, 18), "taps": (3, 3), "batch": 2} | channels | fields)


@st.composite
def layers_for(draw, algorithm):
    """Random layers that the algorithm takes."""
    rank = draw(st.sampled_from([2, 1, 3]))

    def per_axis(values):
        return draw(st.tuples(*[values] * rank))

    step = draw(st.sampled_from(["neither", "strides", "dilations"]))
    steps = {} if step == "neither" else {step: per_axis(st.integers(1, 3))}
    if algorithm == "depthwise":
        width = draw(st.sampled_from([1, 2, 3]))
        channels = {"groups": draw(st.integers(2, 40)), "in_channels": width, "out_channels": width}
    elif algorithm == FOLDING:
        channels = {
            "in_channels": draw(st.integers(1, 5)),
            "out_channels": draw(st.integers(1, 110)),
            "channels_first": draw(st.booleans()),
        }
    else:
        counts = st.integers(4, 40) if algorithm in ("direct", "Winograd") else st.integers(1, 5)
        channels = {
            "groups": draw(st.integers(1, 2)),
            "in_channels": draw(counts),
            "out_channels": draw(counts),
            "channels_first": draw(st.booleans()),
        }
    return Layer(
        extents=per_axis(st.integers(6, {1: 150, 2: 26, 3: 10}[rank])),
        taps=per_axis(st.integers(2, {1: 19, 2: 7, 3: 3}[rank])),
        batch=draw(st.integers(1, 3)),
        padding=draw(st.sampled_from(["SAME", "CAUSAL", "FULL"])),
        dtype=draw(st.sampled_from(["float32", "float64", "float16"])),
        **steps,
        **channels,
    )
