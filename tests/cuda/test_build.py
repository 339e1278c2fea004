"""Every family of kernels compiles for real GPUs, at real sizes. That needs no GPU."""

from itertools import product

import numpy as np
import pytest

import tfconv as tc
from tests import harness, oracle
from tests.oracle import Layer
from tests.processes import call_in_fresh_process, run_python
from tfconv import nn
from tfconv.engines.cuda import CudaEngine, compiler
from tfconv.graph.nesting import flatten
from tfconv.ops.elementwise import elementwise

pytestmark = pytest.mark.cuda

LAYERS = (
    *(Layer((14, 14), (3, 3), 256, 256, batch=64, dtype=each) for each in ("float32", "float16")),
    Layer((28, 28), (1, 1), 4096, 64, batch=8, dtype="float64"),
    Layer((2**20,), (3,), 3, 64, batch=64),  # with 64-bit offsets
    Layer((900,) * 3, (3, 3, 3), 3, 16, strides=(2, 2, 2), channels_first=True, dtype="float16"),
    Layer((28, 28), (3, 3), 4, 4, groups=32, batch=64),
    Layer((56, 56), (7, 7), groups=96, batch=64, depthwise=True),
)
# The least that a GPU of each capability lets one program have.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


def graphs():
    for layer in LAYERS:
        shapes = layer.input_shape, layer.filter_shape, layer.output_shape
        operands = [tc.placeholder(layer.dtype, shape) for shape in shapes]
        yield [harness.build(layer, each, operands) for each in oracle.PRIMITIVES], operands
    x, rows = tc.placeholder("float32", [8, 32, 32, 64]), tc.placeholder("int64", [50])
    y = tc.dropout(tc.max_pool(tc.relu(tc.conv2D(x, np.ones((1, 1, 64, 32)))), 3, 2), 0.5)
    y = tc.gather(tc.softmax(y @ tc.transpose(y, [0, 1, 3, 2])), rows, 1)
    y = nn.LSTM(100, bidirectional=True, peepholes=True)(y[:, :, 0])
    unary = ("log", "log1p", "erf", "erfc", "floor", "ceil", "round", "sqrt", "sign", "sigmoid")
    others = [elementwise(name, x) for name in unary] + [x**x, x // x, x % x, rows**rows // rows]
    yield [tc.gradients(y, [x]), others], [x, rows]


def planned_codes(monkeypatch):
    codes, kernel_of = {}, CudaEngine._kernel

    def noting(engine, work):
        works = [work, *(each for each in work.preparations.values() if hasattr(each, "planned"))]
        codes.update(dict.fromkeys(planned.code for each in works for planned in each.planned))
        return kernel_of(engine, work)

    monkeypatch.setattr(CudaEngine, "_kernel", noting)
    everything, auto, direct = (
        list(graphs()),
        tc.Session("cuda"),
        tc.Session("cuda", None, "direct"),
    )
    for session, (fetches, feeds) in [
        *product([auto], everything),
        *product([direct], everything[:2]),
    ]:
        executable = session._executable(flatten(fetches), feeds)
        executable.interpreter([np.broadcast_to(np.zeros((), t.dtype), t.shape) for t in feeds])
    return list(codes)


def build(codes, capability):
    binaries = compiler.all_compiled(codes, capability)
    return [
        (each.metadata.shared, each.metadata.global_scratch_size, each.asm["ptx"])
        for each in binaries
    ]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_family_compiles(monkeypatch, tmp_path, capability):
    codes = planned_codes(monkeypatch)
    assert {code.name for code in codes} >= {
        *("implicit_product", "sliding_windows", "product", "sum", "max", "elementwise", "random"),
        *(
            "copy",
            "transpose",
            "clear",
            "pack",
            "gather",
            "scatter_add",
            "max_pool",
            "max_pool_gradient",
        ),
        *("lstm_step", "lstm_step_back"),
    }
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = call_in_fresh_process(build, codes, capability, environment=environment, timeout=600)
    for code, (shared, scratch, assembly) in zip(codes, built, strict=True):
        assert shared <= SHARED_BYTES[capability], code.text
        assert not scratch
        parameters = assembly.partition(".entry")[2].partition(")")[0]
        assert parameters.count(".param ") == len(code.signature) + 2
        assert "atom." not in assembly
        assert "mma" in assembly or "product" not in code.name


@pytest.mark.parametrize(
    ("setup", "error", "advice"),
    [
        ("sys.modules['cupy'] = None", "MissingExtraError", "tfconv[cuda]"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "DeviceError", "no usable GPU"),
    ],
)
def test_a_missing_extra_or_gpu_is_named(setup, error, advice):
    output = run_python("-c", f"import os, sys, tfconv; {setup}; tfconv.Session('cuda')", status=1)
    assert error in output.splitlines()[-1]
    assert advice in output.splitlines()[-1]
