"""Reverse-mode differentiation over the ops' own rules."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from tfconv.graph.dtypes import is_inexact
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from tfconv.graph.nesting import flatten, unflatten
from tfconv.graph.spec import compatible, is_known
from tfconv.graph.tensor import Node, Tensor, apply, ordered
from tfconv.ops.array import SameShape, of_one_dtype, shape
from tfconv.ops.broadcasting import broadcast_to, ones_like, zeros_like
from tfconv.ops.shaping import reshape


def gradients(ys: Any, xs: Any, grad_ys: Any = None) -> Any:
    """The gradient of the sum of all `ys` for each of `xs`, nested like `xs`.

    Both are a tensor, or lists, tuples and dicts of them. `grad_ys`, nested like `ys`, weights
    their cells; None stands for ones. An x that no y depends on gets zeros. The results are
    ordinary tensors, so they can be differentiated in turn. As in TensorFlow, the gradient for
    a complex x has that for its real part and that for its imaginary part as its own.
    """
    sources = _tensors(xs, "xs")
    totals = backpropagate(ys, sources, grad_ys)
    return unflatten(xs, [_total(totals, source) for source in sources])


def backpropagate(
    ys: Any, sources: Sequence[Tensor], grad_ys: Any = None, cut: Container[Tensor] = ()
) -> dict[Tensor, Tensor]:
    """The gradient for each tensor on a differentiable path from a source to a y, and no other.

    No path goes through a tensor in `cut`.
    """
    targets = _tensors(ys, "ys")
    nodes = ordered((target.node for target in targets if target not in cut), cut)
    varying = _varying(nodes, sources)
    totals: dict[Tensor, Tensor] = {}

    def accumulate(tensor: Tensor, gradient: Tensor) -> None:
        gradient = _with_known_extents(gradient, tensor)
        totals[tensor] = totals[tensor] + gradient if tensor in totals else gradient

    for target, weight in zip(targets, _weights(ys, grad_ys), strict=True):
        accumulate(target, _seed(target, weight))
    for node in reversed(nodes):
        outputs = node.outputs
        if not node.op.differentiable or not any(output in totals for output in outputs):
            continue
        upstream = [_total(totals, output) for output in outputs]
        indices = [index for index, operand in enumerate(node.inputs) if operand in varying]
        for index, gradient in zip(
            indices, node.op.gradients(node, indices, *upstream), strict=True
        ):
            if gradient is not None:
                accumulate(node.inputs[index], gradient)
    return totals


def _tensors(nest: Any, name: str) -> list[Tensor]:
    tensors = flatten(nest)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(
                f"gradients: {name} must be tensors, not {type(tensor).__name__}; wrap an array in "
                "tc.constant before building on it"
            )
        if not is_inexact(tensor.dtype):
            raise DTypeError(
                f"gradients: {name} has {tensor!r}, but only floating-point and complex tensors "
                "have gradients; convert it with tc.cast"
            )
    return tensors


def _varying(nodes: Sequence[Node], sources: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that depend smoothly on a source: no other needs a gradient."""
    varying = set(sources)
    for node in nodes:
        if node.op.differentiable and not varying.isdisjoint(node.inputs):
            varying.update(output for output in node.outputs if is_inexact(output.dtype))
    return varying


def _weights(ys: Any, grad_ys: Any) -> list[Any]:
    """One entry for each y. It follows the nesting of `ys`, since a list may also be an array."""
    if isinstance(ys, Tensor):
        listed = isinstance(grad_ys, list | tuple) and len(grad_ys) == 1
        # As in TensorFlow, a lone y may have its weights in a list.
        lone = listed and getattr(grad_ys[0], "ndim", None) == ys.ndim
        return [grad_ys[0] if lone else grad_ys]
    if grad_ys is None:
        return [None] * len(flatten(ys))
    keys = range(len(ys)) if isinstance(ys, list | tuple) else list(ys)
    try:
        pairs = [(ys[key], grad_ys[key]) for key in keys] if len(grad_ys) == len(ys) else None
    except (LookupError, TypeError):
        pairs = None
    if pairs is None:
        raise ArgumentError(f"gradients: grad_ys must be nested like ys, with {len(ys)} entries")
    return [weight for y, entry in pairs for weight in _weights(y, entry)]


def _seed(y: Tensor, weight: Any) -> Tensor:
    if weight is None:
        if y.dtype.kind == "c":
            raise DTypeError(f"gradients: {y!r} is complex, so it needs grad_ys; or use tc.abs")
        return ones_like(y)
    _, seed = of_one_dtype("gradients", {"ys": y, "grad_ys": weight}, leader="ys")
    if not seed.ndim:
        return broadcast_to(seed, shape(y)) if y.ndim else seed
    if not compatible(seed.spec.shape, y.spec.shape):
        raise ShapeError(
            f"gradients: grad_ys has shape {list(seed.spec.shape)} for {y!r}; give a scalar or "
            "one weight for each cell"
        )
    if is_known(y.spec.shape) and seed.spec.shape == y.spec.shape:
        return seed
    return apply(SameShape("gradients: grad_ys", "ys"), [seed, shape(y)]).output()


def _total(totals: dict[Tensor, Tensor], tensor: Tensor) -> Tensor:
    return totals[tensor] if tensor in totals else zeros_like(tensor)


def _with_known_extents(gradient: Tensor, tensor: Tensor) -> Tensor:
    """The gradient, with every extent known that its tensor's is."""
    pairs = zip(gradient.spec.shape, tensor.spec.shape, strict=True)
    vaguer = any(ours is None and theirs is not None for ours, theirs in pairs)
    return reshape(gradient, shape(tensor)) if vaguer else gradient
