"""A slice of the fuzzer's graphs."""

import pytest

from tests import fuzz


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_matches_the_reference(seed):
    fuzz.check(seed)
