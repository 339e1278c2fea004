"""The protocol that every op follows."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tfconv.graph.spec import Spec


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

    @property
    def kind(self) -> str:
        """What users call this op, for names and messages."""
        return type(self).__name__.lower()

    @abc.abstractmethod
    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        """The shape rule: checks the operands and describes each result.

        It runs when the op is built, where extents may be unknown, and again at each binding,
        where none is.
        """

    @abc.abstractmethod
    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        """The op in plain NumPy. Each result is a fresh C-ordered array."""
