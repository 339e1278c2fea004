import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfconv as tc
from tests.frontend.doubles import Call
from tests.lowering.doubles import writing_session
from tfconv.graph.tensor import apply
from tfconv.lowering import arena

W = np.ones((1, 4, 4), "float32")
x = tc.placeholder("float32", [1, 64, 4])
X = np.ones(x.shape, "float32")


def chain(y, length):
    for _ in range(length):
        y = tc.conv1D(y, W)
    return y


@pytest.mark.parametrize("most_pairs", [0, 10**6])
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 6)), min_size=10, max_size=40))
def test_blocks_that_are_alive_together_do_not_overlap(most_pairs, draws):
    blocks = [arena.Block(size, n // 2, n // 2 + life) for n, (size, life) in enumerate(draws)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "_MOST_PAIRS", most_pairs)
        offsets, total = arena.pack(blocks)
    placed = list(zip(blocks, offsets, strict=True))
    assert all(at % 64 == 0 and at + block.size <= total for block, at in placed)
    for (a, a_at), (b, b_at) in itertools.combinations(placed, 2):
        assert a.last < b.first or min(a_at + a.size, b_at + b.size) <= max(a_at, b_at)


def test_a_chain_takes_turns_between_two_places():
    memory = writing_session().memory(chain(x, 10), {x: X})
    assert (memory.arena, memory.activations) == (2 * X.nbytes, 3 * X.nbytes)


def test_a_view_keeps_its_memory_alive_and_a_result_leaves_the_arena():
    session, early = writing_session(), tc.reshape(chain(x, 1), [1, 4, 64])
    late = tc.concat([early, tc.reshape(chain(x + x, 4), early.shape)])
    flat = tc.reshape(chain(x, 2), [-1])
    function = session.compile([late, flat, tc.reshape(flat, [2, -1]), tc.reshape(x, [-1])], [x])
    results = function(X)
    function(0 * X)
    assert [np.unique(each).tolist() for each in results] == [[4, 512], [16], [16], [1]]
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations([X, *results], 2)))


def test_a_run_inside_a_run_has_its_own_arena():
    session, early = writing_session(), chain(x, 1)
    inner = session.compile(chain(x, 3), [x])
    inner(X)
    _, result = session.run([apply(Call(lambda _: inner(0 * X)), [early]), chain(early, 1)], {x: X})
    assert (result == 16).all()
