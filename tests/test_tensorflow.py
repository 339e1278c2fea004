"""A real TensorFlow agrees, given the very same keyword arguments."""

import importlib.util

import attrs
import numpy as np
import pytest

import tfconv as tc
from tests.harness import builder_names, operand_keywords
from tests.oracle import Layer
from tests.processes import call_in_fresh_process

pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow"),
]

FAMILIES = {
    "2d": Layer((13, 16), (3, 4), 3, 5, batch=2, dtype="float64"),
    "depthwise": Layer((13, 16), (3, 4), 1, 2, groups=3, batch=2, dtype="float64", depthwise=True),
    "3d": Layer((9, 12, 10), (3, 4, 2), 3, 5, batch=2, dtype="float64"),
}


def variations(layer):
    strides, dilations = (2, 3, 1)[: layer.rank], (3, 2, 2)[: layer.rank]
    changes = {
        "valid": {"padding": "VALID"},
        "same-strided": {"strides": strides},
        "same-dilated": {"dilations": dilations},
        "valid-strided-dilated": {"padding": "VALID", "strides": strides, "dilations": dilations},
        "grouped": {"groups": 2, "strides": strides, "dilations": dilations},
    }
    if layer.rank == 2:  # TensorFlow's 3-D ops have no explicit padding.
        changes["explicit"] = {"padding": ((1, 4), (2, 0)), "strides": strides}
    for name, change in changes.items():
        yield f"{name}-last", attrs.evolve(layer, **change)
        yield f"{name}-first", attrs.evolve(layer, **change, channels_first=True)


def raw_op_keywords(layer, primitive):
    def full_rank(spatial, other):
        return [other, other, *spatial] if layer.channels_first else [other, *spatial, other]

    keywords = operand_keywords(layer, primitive, layer.normal_operands()) | {
        "strides": full_rank(layer.strides, 1),
        "dilations": full_rank(layer.dilations, 1),
        "data_format": "N" + "".join(full_rank("DHW"[-layer.rank :], "C"))[1:],
        "padding": layer.padding,
    }
    if not isinstance(layer.padding, str):
        pads = np.ravel(full_rank(layer.padding, (0, 0))).tolist()
        keywords |= {"padding": "EXPLICIT", "explicit_paddings": pads}
    return keywords


CALLS = {
    f"{family}-{name}-{primitive}": (builder, raw_op_keywords(layer, primitive))
    for family, base in FAMILIES.items()
    for name, layer in variations(base)
    for primitive, builder in builder_names(layer).items()
}


def run_in_tensorflow(calls):
    import tensorflow as tf

    def run(builder, keywords):
        op = getattr(tf.raw_ops, builder[0].upper() + builder[1:])
        # Through XLA, because the plain CPU kernels refuse or mishandle many of these.
        return tf.function(lambda given: op(**given), jit_compile=True)(keywords).numpy()

    return {name: run(*call) for name, call in calls.items()}


@pytest.fixture(scope="module")
def tensorflow_results():
    # In its own process, because TensorFlow brings a second copy of LLVM.
    return call_in_fresh_process(run_in_tensorflow, CALLS, timeout=600)


@pytest.mark.parametrize("name", CALLS)
def test_tensorflow_agrees(session, tensorflow_results, name):
    builder, keywords = CALLS[name]
    result = session.run(getattr(tc, builder)(**keywords))
    np.testing.assert_allclose(result, tensorflow_results[name], rtol=0, atol=1e-11, strict=True)
