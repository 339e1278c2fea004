"""The rewrites, in the order in which they run."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from tfconv.lowering import (
    chains,
    convolutions,
    fusion,
    layout,
    recompute,
    recurrent,
    schedule,
    simplify,
)
from tfconv.lowering.bound import Convolve
from tfconv.lowering.flow import Flow

Rewrite = Callable[[Flow], None]

OPTIONAL: tuple[Rewrite, ...] = (
    recurrent.project_first,
    simplify.drop_identities,
    simplify.sums_as_reductions,
    simplify.delay_broadcasts,
    convolutions.matmul_as_convolution,
    layout.channels_last,
    simplify.simplify_transposes,
    convolutions.fold_padding,
    recompute.recompute_cheap_values,
    fusion.fuse_elementwise,
    fusion.fuse_epilogues,
    fusion.fuse_sums,
    chains.join_chains,
    schedule.free_early,
)

_enabled = contextvars.ContextVar("rewrites", default=OPTIONAL)


def rewrite(flow: Flow) -> None:
    simplify.resolve_updates(flow)
    if len(flow.instructions) == 1 and flow.has(Convolve):
        return  # a lone convolution may be bound for each new size, so this is worth its time
    for each in _enabled.get():
        each(flow)


@contextlib.contextmanager
def only(*rewrites: Rewrite) -> Iterator[None]:
    """For tests: what this thread binds inside the block gets just these optional rewrites."""
    token = _enabled.set(rewrites)
    try:
        yield
    finally:
        _enabled.reset(token)
