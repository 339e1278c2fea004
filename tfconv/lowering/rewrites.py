"""The rewrites, in the order in which they run."""

from __future__ import annotations

from tfconv.lowering.flow import Flow


def rewrite(flow: Flow) -> None:
    flow.prune()
