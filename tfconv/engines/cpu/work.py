"""From the stages of an op to the kernel that the interpreter calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tfconv.engines.cpu.job import STACK_SCRATCH_BYTES, Stage, Team
from tfconv.engines.cpu.memory import Allocator, borrow, give_back
from tfconv.engines.protocol import Kernel, Preparation

# Takes the operands, and then the arrays to write the results into.
Writer = Callable[..., object]


class Work(NamedTuple):
    name: str
    stages: Sequence[Stage]
    operands: int
    workspace_bytes: int = 0
    preparations: Mapping[int, Preparation] = MappingProxyType({})
    interruptible: bool = True

    def writer(self, team: Team, results: int = 1) -> Writer:
        native, scratch_bytes = team.link(
            self.stages, self.operands + results, self.workspace_bytes, self.interruptible
        )

        def write(*arrays: np.ndarray) -> None:
            scratch = borrow(scratch_bytes)
            native(*arrays, scratch)
            give_back(scratch)

        return native if scratch_bytes <= STACK_SCRATCH_BYTES else write

    def kernel(self, team: Team, *results: Allocator) -> Kernel:
        write = self.writer(team, len(results))
        return Kernel(runner(write, self.operands, *results), self.name, self.preparations, write)


def runner(
    write: Writer, operands: int, *allocators: Allocator
) -> Callable[..., tuple[np.ndarray, ...]]:
    allocate = allocators[0]

    def run(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        results = tuple([allocate() for allocate in allocators])
        write(*arrays, *results)
        return results

    # For a tiny convolution, packing and unpacking the arguments would add a fifth.
    def run_binary(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
        result = allocate()
        write(first, second, result)
        return (result,)

    return run_binary if (operands, len(allocators)) == (2, 1) else run
