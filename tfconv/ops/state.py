"""Variables, and the ops that update them. Their values live in a session."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from tfconv.graph.arrays import as_flag
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from tfconv.graph.nesting import flatten
from tfconv.graph.op import Effect, Op
from tfconv.graph.spec import Spec, compatible, is_known
from tfconv.graph.tensor import Node, Tensor, apply, node_of, ordered
from tfconv.ops.array import as_tensor, of_one_dtype
from tfconv.ops.sources import TensorLike


@attrs.frozen(eq=False)
class Variable(Op):
    """It compares by identity: two variables that start alike are still two."""

    # Not an operand, so that neither runs nor gradients go past the variable.
    initial: Tensor
    trainable: bool = True
    # Orders variables of one name, however a graph happens to reach them.
    serial: int = attrs.field(factory=itertools.count().__next__, init=False, repr=False)

    effect = Effect.STATEFUL

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(self.initial.dtype, self.initial.spec.shape),)

    def evaluate(self, *operands: np.ndarray) -> NoReturn:
        raise ArgumentError("a variable has no value outside a session")


@attrs.frozen
class Assign(Op):
    """From a variable and a value, the variable's next value, which the session then stores."""

    accumulate: bool = False

    effect = Effect.STATEFUL

    @property
    def kind(self) -> str:
        return "assign_add" if self.accumulate else "assign"

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        target, value = operands
        if not compatible(target.shape, value.shape):
            raise ShapeError(
                f"{self.kind}: value has shape {list(value.shape)}, but the variable's is "
                f"{list(target.shape)} and never changes; reshape or broadcast the value"
            )
        return (Spec(target.dtype, target.shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        target, value = operands
        with np.errstate(all="ignore"):
            return (np.asarray(target + value) if self.accumulate else value.copy(),)


@attrs.frozen
class Group(Op):
    effect = Effect.STATEFUL

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return ()

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return ()


def variable(initial: TensorLike, name: str | None = None, trainable: bool = True) -> Tensor:
    """A tensor whose value lives in each session, where it starts as `initial` on first use."""
    tensor = as_tensor(initial, "variable: initial")
    if not is_known(tensor.spec.shape):
        raise ShapeError(
            f"variable: initial has shape {list(tensor.spec.shape)}, but every extent of a "
            "variable must be known; start it from an array"
        )
    op = Variable(tensor, as_flag(trainable, "variable: trainable"))
    return apply(op, name=name).output()


def assign(variable: Tensor, value: TensorLike, name: str | None = None) -> Tensor:
    """`value`. A run that depends on this op stores it in `variable` as its last act."""
    return _update(Assign(), variable, value, name)


def assign_add(variable: Tensor, value: TensorLike, name: str | None = None) -> Tensor:
    """`variable + value`. A run that depends on this op adds `value` as its last act."""
    return _update(Assign(accumulate=True), variable, value, name)


def group(*updates: Any, name: str | None = None) -> Node:
    """One fetch, whose result is None, for all the updates that its arguments depend on.

    They are tensors and groups, or lists, tuples and dicts of them.
    """
    inputs: list[Tensor] = []
    for update in flatten(updates):
        if isinstance(update, Tensor):
            inputs.append(update)
        elif isinstance(update, Node) and type(update.op) is Group:
            inputs += update.inputs
        else:
            raise ArgumentTypeError(f"group takes tensors and groups, not {update!r}")
    return apply(Group(), inputs, name)


def variables_of(fetches: Iterable[Tensor | Node]) -> list[Tensor]:
    """The variables that the fetches depend on, in the order of their first use."""
    nodes = ordered(map(node_of, fetches))
    return [node.output() for node in nodes if type(node.op) is Variable]


def as_variable(tensor: object, what: str) -> Variable:
    if not (isinstance(tensor, Tensor) and type(tensor.op) is Variable):
        got = repr(tensor) if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise ArgumentTypeError(f"{what} must come from tc.variable, unlike {got}")
    return tensor.op


def _update(op: Assign, target: Tensor, value: TensorLike, name: str | None) -> Tensor:
    as_variable(target, f"{op.kind}: variable")
    if op.accumulate and target.dtype.kind == "b":
        raise DTypeError(f"{op.kind}: variable {target.name!r} is bool; use tc.assign")
    return apply(op, of_one_dtype(op.kind, {"variable": target, "value": value}), name).output()
