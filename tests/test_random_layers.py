"""Every engine against the oracle, over random geometries."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tests.harness import compute_all
from tests.strategies import layers

# Hypothesis tends to vary one example many times, which would leave some ranks nearly untried.
each_rank = pytest.mark.parametrize("rank", [1, 2, 3, 4])


@each_rank
@given(data=st.data(), constant_filter=st.booleans())
def test_primitives_match_the_oracle(checker, rank, data, constant_filter):
    checker.check(data.draw(layers(ranks=[rank])), constant_filter=constant_filter)


@pytest.mark.slow
@each_rank
@settings(max_examples=40)
@given(data=st.data(), constant_filter=st.booleans())
def test_primitives_match_the_oracle_on_many_layers(checker, rank, data, constant_filter):
    checker.check(data.draw(layers(ranks=[rank])), constant_filter=constant_filter)


@settings(max_examples=50)
@given(layer=layers(empty=True))
def test_empty_layers_give_zeros_of_the_right_shape(checker, layer):
    assert not any(result.any() for result in checker.check(layer))


@pytest.mark.parametrize("session_options", ["numpy", "direct"], indirect=True)
@given(layer=layers(dtypes=["float32", "float64"]))
def test_direct_sums_of_whole_numbers_are_exact_and_adjoint(session, layer):
    x, w, dy = operands = layer.whole_operands()
    y, dx, dw = results = compute_all(session, layer, operands)
    for primitive, result in zip(oracle.PRIMITIVES, results, strict=True):
        np.testing.assert_array_equal(result, oracle.exact(layer, primitive, operands))
    totals = [np.sum(a * b, dtype="float64") for a, b in [(y, dy), (x, dx), (w, dw)]]
    assert totals[0] == totals[1] == totals[2]
