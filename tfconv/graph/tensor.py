"""The graph: immutable nodes that compare by identity, and the tensors that they produce."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tfconv.graph.errors import ArgumentTypeError
from tfconv.graph.names import node_name
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec

# Set while `jit` traces a function for all sizes at once.
tracing_any_size = contextvars.ContextVar("tracing_any_size", default=False)

# The builders behind Python's operators. `ops.operators` fills this in, as ops build on tensors.
OPERATORS: dict[str, Callable[..., Tensor]] = {}


def _method(name: str) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        return OPERATORS[name](*operands)

    return method


def _reflected(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda tensor, other: OPERATORS[name](other, tensor)


class ExtentsNeeded(BaseException):
    """Tells `jit` that the function reads extents, so it must be traced for each shape.

    It is no `Exception`, so that it passes through the function's own handlers.
    """


class Node:
    """An op applied to its inputs. It has any number of outputs."""

    __slots__ = ("__weakref__", "_outputs", "inputs", "name", "op", "specs")

    def __init__(
        self, op: Op, inputs: tuple[Tensor, ...], specs: tuple[Spec, ...], name: str
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.specs = specs
        self.name = name
        # Held weakly: without cycles, a graph's constants are freed the moment it is dropped.
        self._outputs: dict[int, weakref.ref[Tensor]] = {}

    def output(self, index: int = 0) -> Tensor:
        """The one tensor that stands for this output."""
        reference = self._outputs.get(index)
        tensor = reference() if reference else None
        if tensor is None:
            tensor = Tensor(self, index)
            self._outputs[index] = weakref.ref(tensor)
        return tensor

    @property
    def outputs(self) -> list[Tensor]:
        return [self.output(index) for index in range(len(self.specs))]

    def __repr__(self) -> str:
        return f"<Node {self.name!r} from {self.op.kind}>"

    def __reduce__(self) -> tuple[Any, ...]:
        edges = [(tensor.node, tensor.index) for tensor in self.inputs]
        fields = (self.op, edges, self.specs, self.name)
        if self.specs:  # `Tensor.__reduce__` has listed the nodes before it
            return _restore_node, fields
        return _restore_root, (ordered(tensor.node for tensor in self.inputs), *fields)


class Tensor:
    """A value that a session can compute. Tensors hash and compare by identity."""

    __slots__ = ("__weakref__", "index", "node", "spec")

    # Makes NumPy's operators defer to this class instead of treating a tensor as an object.
    __array_ufunc__ = None

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("sub"), _reflected("sub")
    __mul__, __rmul__ = _method("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _method("truediv"), _reflected("truediv")
    __floordiv__, __rfloordiv__ = _method("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _method("mod"), _reflected("mod")
    __pow__, __rpow__ = _method("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("and"), _reflected("and")
    __or__, __ror__ = _method("or"), _reflected("or")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("invert")
    __getitem__ = _method("getitem")

    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        self.index = index
        self.spec = node.specs[index]

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def name(self) -> str:
        return f"{self.node.name}/output_{self.index}" if self.index else self.node.name

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        """The extents, with None for those that depend on a feed."""
        if tracing_any_size.get() and None in self.spec.shape:
            raise ExtentsNeeded
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.spec} from {self.op.kind}>"

    def __iter__(self) -> Iterator[Tensor]:
        count = self.shape[0] if self.ndim else None
        if count is None:
            raise ArgumentTypeError(
                f"{self!r} has no first axis of known extent to iterate over; index it instead"
            )
        return (self[index] for index in range(count))

    def _repr_svg_(self) -> str | None:
        """A notebook's picture of the graph. Given None, it shows the repr."""
        from tfconv.graph.drawing import picture

        return picture(self.node)

    def __bool__(self) -> NoReturn:
        raise self._has_no_value()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise self._has_no_value()

    def _has_no_value(self) -> ArgumentTypeError:
        return ArgumentTypeError(
            f"{self!r} has no value until it is run; use session.run(tensor) or tc.evaluate(tensor)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # In this order pickle and deepcopy have already seen each node's inputs when they reach
        # it, so they never recurse, and tensors that are saved together still share their nodes.
        return _restore_tensor, (ordered([self.node]), self.index)


def apply(op: Op, inputs: Sequence[Tensor] = (), name: str | None = None) -> Node:
    """Checks the inputs against the op's shape rule and adds a node. Computes nothing."""
    specs = op.infer([tensor.spec for tensor in inputs])
    return Node(op, tuple(inputs), specs, node_name(op.kind, name))


def renamed(tensor: Tensor, name: str | None) -> Tensor:
    """Gives the user's name to the last op of a composition."""
    if name is None:
        return tensor
    return apply(tensor.op, tensor.node.inputs, name).output(tensor.index)


def node_of(fetch: Tensor | Node) -> Node:
    return fetch.node if isinstance(fetch, Tensor) else fetch


def ordered(roots: Iterable[Node], cut: Container[Tensor] = ()) -> list[Node]:
    """The flat form of a graph: the roots and what they depend on, each after its inputs.

    The walk does not go past the tensors in `cut`.
    """
    nodes: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            nodes.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            for tensor in reversed(node.inputs):
                if tensor not in cut:
                    stack.append((tensor.node, False))
    return nodes


def _restore_node(
    op: Op, edges: list[tuple[Node, int]], specs: tuple[Spec, ...], name: str
) -> Node:
    return Node(op, tuple(node.output(index) for node, index in edges), specs, name)


def _restore_root(_earlier: list[Node], *fields: Any) -> Node:
    """A node with no outputs, such as a group, has no tensor to bring its graph along in order."""
    return _restore_node(*fields)


def _restore_tensor(nodes: list[Node], index: int) -> Tensor:
    return nodes[-1].output(index)
