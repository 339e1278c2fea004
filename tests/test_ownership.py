"""Any array is accepted, and nothing the caller holds is shared with a session."""

import itertools

import numpy as np
import pytest

import tfconv as tc
from tests.harness import assert_same_bits, build, compute
from tests.oracle import FORWARD, PRIMITIVES, Layer, Operands

LAYER = Layer((9, 7), (3, 3), 5, 6, batch=2)


def sliced(array, _):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def reversed_view(array, _):
    return np.flip(np.flip(array).copy())


def broadcast(array, _):
    return np.broadcast_to(array[:1], array.shape)


def fortran_ordered(array, _):
    return np.asfortranarray(array)


def read_only(array, _):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array, _):
    shifted = bytearray(1) + array.tobytes()
    return np.frombuffer(shifted, array.dtype, offset=1).reshape(array.shape)


def byte_swapped(array, _):
    return array.astype(array.dtype.newbyteorder())


def memory_mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize(
    "kind",
    [
        sliced,
        reversed_view,
        broadcast,
        fortran_ordered,
        read_only,
        unaligned,
        byte_swapped,
        memory_mapped,
    ],
)
def test_every_kind_of_array_is_accepted(session, kind, tmp_path):
    arrays = LAYER.normal_operands()._asdict()
    odd = Operands(*(kind(array, tmp_path / f"{name}.npy") for name, array in arrays.items()))
    plain = Operands(*(np.array(array, LAYER.dtype, order="C") for array in odd))
    inputs = [tc.placeholder(LAYER.dtype, array.shape) for array in plain]
    fetches = [build(LAYER, primitive, inputs) for primitive in PRIMITIVES]
    compiled = session.compile(fetches, inputs)

    def as_feeds(operands):
        return session.run(fetches, dict(zip(inputs, operands, strict=True)))

    def as_arguments(operands):
        return compiled(*operands)

    def as_constants(operands):
        return session.run([build(LAYER, primitive, operands) for primitive in PRIMITIVES])

    for route in (as_feeds, as_arguments, as_constants):
        # Plain arrays go first, so that a path remembered for them then meets the odd ones.
        for expected, result in zip(route(plain), route(odd), strict=True):
            assert_same_bits(result, expected)


def test_constants_are_snapshots(session):
    operands = LAYER.normal_operands()
    expected = session.run(build(LAYER, FORWARD, operands))
    y = build(LAYER, FORWARD, operands._replace(x=tc.constant(operands.x)))
    for array in operands:
        array.fill(np.nan)
    assert_same_bits(session.run(y), expected)


def test_a_fed_array_is_read_afresh_on_every_run(session):
    x, w, _ = LAYER.normal_operands()
    convolve = tc.jit(lambda x, w: build(LAYER, FORWARD, (x, w, None)), session=session)
    first = convolve(x, w)
    x *= 2
    w *= 2
    assert_same_bits(convolve(x, w), 4 * first)


def test_feeds_are_never_written(checker):
    operands = LAYER.normal_operands()
    checker.check(LAYER, operands, constant_filter=False)
    for fed, original in zip(operands, LAYER.normal_operands(), strict=True):
        assert fed.flags.writeable
        assert_same_bits(fed, original)


def test_results_belong_to_the_caller(session):
    image, weights, _ = LAYER.normal_operands()
    x, w = tc.placeholder(LAYER.dtype, image.shape), tc.constant(weights)
    y, twin = (build(LAYER, FORWARD, (x, w, None)) for _ in range(2))
    fetches = [y, twin, x, w, tc.cast(x, LAYER.dtype), tc.shape(x)]
    compiled = session.compile(fetches, [x])

    results = [*compiled(image), *compiled(image), *session.run(fetches, {x: image})]
    for one, other in itertools.combinations([image, weights, *results], 2):
        assert not np.shares_memory(one, other)

    originals = [result.copy() for result in results]
    compiled(-image)
    for result, original in zip(results, originals, strict=True):
        assert_same_bits(result, original)
        result.fill(0)
    for result, original in zip(compiled(image), originals, strict=False):
        assert_same_bits(result, original)


def test_a_result_outlives_its_session(session_options):
    operands = LAYER.normal_operands()
    with tc.Session(**session_options) as session:
        result = compute(session, LAYER, FORWARD, operands)
        original = result.copy()
    with tc.Session(**session_options) as session:
        compute(session, LAYER, FORWARD, LAYER.normal_operands(seed=1))
    assert_same_bits(result, original)
