"""The protocol that every op follows."""

from __future__ import annotations

import abc
import enum
import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tfconv.graph.errors import ArgumentError
from tfconv.graph.spec import Spec

if TYPE_CHECKING:
    from tfconv.graph.tensor import Node, Tensor


class Effect(enum.Enum):
    """Only pure ops are merged, folded, or skipped when nothing reads their results."""

    PURE = "pure"
    STATEFUL = "stateful"
    RANDOM = "random"


class Op(abc.ABC):
    """What a node does, apart from its operands. Subclasses are frozen and compare by value."""

    __slots__ = ()

    effect: ClassVar[Effect] = Effect.PURE
    # The operands whose values, rather than just their shapes, the shape rule reads.
    size_operands: ClassVar[tuple[int, ...]] = ()
    # False for an op whose results count as constants when differentiating.
    differentiable: ClassVar[bool] = True

    @property
    def kind(self) -> str:
        """What users call this op, for names and messages."""
        return _snake_case(type(self).__name__)

    @abc.abstractmethod
    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        """The shape rule: checks the operands and describes each result.

        It runs when the op is built, where extents may be unknown, and again at each binding,
        where none is.
        """

    @abc.abstractmethod
    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        """The op in plain NumPy. Each result is a fresh C-ordered array."""

    def gradients(
        self, node: Node, indices: Sequence[int], *upstream: Tensor
    ) -> Iterable[Tensor | None]:
        """For several operands. An op with very many overrides this to share their work."""
        return (self.gradient(node, index, *upstream) for index in indices)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor | None:
        """The gradient for the floating-point operand `node.inputs[index]`, or None for zero.

        `upstream` has the gradient of each result. Rules build ops, so that any order works.
        """
        raise ArgumentError(
            f"gradients: {node.name!r} comes from {self.kind}, which has no gradient; "
            "wrap it in tc.stop_gradient to treat it as a constant"
        )


@functools.lru_cache
def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
