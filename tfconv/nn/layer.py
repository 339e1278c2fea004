"""What all layers share: variables made on first use, under paths, from derived seeds."""

from __future__ import annotations

import abc
import contextvars
import secrets
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

import tfconv as tc
from tfconv.graph.arrays import as_choice, as_integer
from tfconv.graph.errors import ArgumentError, ShapeError
from tfconv.graph.names import node_name
from tfconv.graph.nesting import flatten
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Tensor, apply
from tfconv.nn.initializers import Draw, Initializer, Shape
from tfconv.ops.array import as_tensor
from tfconv.ops.sources import TensorLike

Activation = str | Callable[[Tensor], Tensor] | None

_ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "hard_swish", "hard_sigmoid"),
    *("sigmoid", "tanh", "softmax"),
)


def as_activation(value: Activation) -> Callable[[Tensor], Tensor] | None:
    if value is None or callable(value):
        return value
    named: Callable[[Tensor], Tensor] = getattr(tc, as_choice(value, _ACTIVATIONS, "activation"))
    return named


class _Scope(NamedTuple):
    """The layer that is being called."""

    layer: Layer
    path: str
    seed: int
    keys: dict[int, str]  # of its sublayers, by id


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("layer", default=None)
# For each result of an outermost call, that layer's variables. A graph names them as it does.
variables_behind: weakref.WeakKeyDictionary[Tensor, dict[str, Tensor]] = weakref.WeakKeyDictionary()


@attrs.define(eq=False, slots=False, kw_only=True)
class Layer(abc.ABC):
    """A function on tensors. Its first call makes its variables, and all calls share them.

    A subclass defines `forward`. Layers in its attributes, or in lists and dicts there, are its
    sublayers, and so is any other that it calls.

    Args:
        name: its part of its variables' paths, in place of its index in a `Sequential`.
        seed: for its initial weights and its dropout. By default it follows from the seed of the
            layer around it, or else is drawn.
    """

    name: str | None = attrs.field(default=None)
    seed: int | None = attrs.field(default=None)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        # Set here, so that a subclass need not call `__init__`.
        vars(layer).update(name=None, seed=None, _built=Built())
        return layer

    @name.validator
    def _check_name(self, _: object, name: str | None) -> None:
        if name is not None:
            node_name(type(self).__name__, name)

    @seed.validator
    def _check_seed(self, _: object, seed: int | None) -> None:
        if seed is not None:
            as_integer(seed, f"{type(self).__name__}: seed")

    @property
    def built(self) -> Built:
        built: Built = vars(self)["_built"]
        return built

    @abc.abstractmethod
    def forward(self, x: Tensor, training: bool) -> Any:
        """Builds the layer's ops."""

    def __call__(self, x: TensorLike, training: bool = False, **operands: Any) -> Any:
        tensor = as_tensor(x, f"{type(self).__name__}: x")
        outer = _scope.get()
        unbuilt = [] if outer else [layer for _, layer in self.walk() if not layer.is_built]
        token = _scope.set(self._enter(outer))
        try:
            result = self.forward(tensor, bool(training), **operands)
        except BaseException:
            for layer in unbuilt:  # or a wrong input would size their weights for good
                layer.built.forget()
            raise
        finally:
            _scope.reset(token)
        results = [each for each in flatten(result) if isinstance(each, Tensor)]
        self.built.record(tensor, results[0] if results else tensor)
        if outer is None:
            made = [each for each in results if each is not tensor]
            variables_behind.update(dict.fromkeys(made, self.variables))
        return result

    @property
    def is_built(self) -> bool:
        return self.built.first_input is not None

    @property
    def sublayers(self) -> dict[str, Layer]:
        return dict(pair for key, value in vars(self).items() for pair in _layers_in(key, value))

    def walk(self, path: str | None = None) -> Iterator[tuple[str, Layer]]:
        """This layer and all inside it, with their paths."""
        yield (path := self.name or "" if path is None else path), self
        for key, layer in self._children().items():
            yield from layer.walk(joined(path, key))

    @property
    def variables(self) -> dict[str, Tensor]:
        """By path, running statistics and those of sublayers too. A shared one is listed once."""
        paths: dict[Tensor, str] = {}
        for path, layer in self.walk():
            for name, variable in layer.built.variables.items():
                paths.setdefault(variable, joined(path, name))
        variables: dict[str, Tensor] = {}
        for variable, path in paths.items():
            if variables.setdefault(path, variable) is not variable:
                raise ArgumentError(
                    f"{type(self).__name__}: two variables have the path {path!r}; rename a layer"
                )
        return variables

    def variable(self, name: str, initial: TensorLike, trainable: bool = True) -> Tensor:
        """In `forward`: this layer's variable of that name, which the first call makes."""
        built, first = self.built, as_tensor(initial, f"{type(self).__name__}: {name}")
        if name not in built.variables:
            stored = built.presets.get(name)
            fits = stored is not None and (stored.dtype, stored.shape) == first.spec[:2]
            path = joined(self._current().path, name)
            value = built.presets.pop(name) if fits else first
            built.variables[name] = tc.variable(value, path, trainable)
        variable = built.variables[name]
        if variable.spec.shape != first.spec.shape:
            raise ShapeError(
                f"{type(self).__name__}: its first input gave it {name} of shape "
                f"{list(variable.spec.shape)}, but this one needs {list(first.spec.shape)}; "
                "make another layer"
            )
        return variable

    def draw(
        self, initializer: Initializer, shape: Shape, dtype: np.dtype, fans: tuple[float, float],
        stream: str = "",
    ) -> Tensor:  # fmt: skip
        """In `forward`: initial values. Each `stream` of a layer is independent of its others."""
        return apply(Draw(initializer, self.derived_seed(stream), shape, dtype, fans)).output()

    def derived_seed(self, stream: str) -> int:
        return _derived(self._current().seed, stream)

    def known_extent(self, x: Tensor, axis: int, what: str = "channels") -> int:
        # Unlike the spec's, this shape tells `jit` to trace for the sizes at hand.
        extent = (x.spec.shape[axis] or x.shape[axis]) if -x.ndim <= axis < x.ndim else None
        if not extent:
            raise ShapeError(
                f"{type(self).__name__}: x has shape {list(x.spec.shape)}, but its {what}, on "
                f"axis {axis}, must be known and at least 1 to size the weights"
            )
        return extent

    def _current(self) -> _Scope:
        if (scope := _scope.get()) is None:
            raise ArgumentError(f"{type(self).__name__}: call it as layer(x), not by its forward")
        return scope

    def _children(self) -> dict[str, Layer]:
        return self.sublayers | self.built.adopted

    def _enter(self, outer: _Scope | None) -> _Scope:
        path, seed = self.name or "", secrets.randbits(63)
        if outer and outer.layer is not self:
            if id(self) not in outer.keys:
                adopted = outer.layer.built.adopted
                outer.keys[id(self)] = f"called_{len(adopted)}"
                adopted[outer.keys[id(self)]] = self
            key = outer.keys[id(self)]
            path, seed = joined(outer.path, key), _derived(outer.seed, key)
        keys = {id(layer): key for key, layer in reversed(self._children().items())}
        return _Scope(self, path, seed if self.seed is None else int(self.seed), keys)


class Built:
    """What a layer's calls have made of it."""

    def __init__(self) -> None:
        self.variables: dict[str, Tensor] = {}
        # Initial values from a file, for variables that are yet to be made.
        self.presets: dict[str, np.ndarray] = {}
        self.first_input: Spec | None = None
        # The layers that it calls but does not hold, as a function in a `Sequential` may.
        self.adopted: dict[str, Layer] = {}
        # The input of each call, by its result.
        self.sources: weakref.WeakKeyDictionary[Tensor, Tensor] = weakref.WeakKeyDictionary()

    def record(self, x: Tensor, result: Tensor) -> None:
        self.first_input = self.first_input or x.spec
        if result is not x:
            self.sources[result] = x

    def forget(self) -> None:
        self.variables, self.adopted, self.first_input = {}, {}, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sources": dict(self.sources)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sources=weakref.WeakKeyDictionary(state["sources"]))


def weights_dtype(x: Tensor) -> np.dtype:
    """Half precision would lose small updates, so its weights are float32."""
    return np.promote_types(x.dtype, np.float32)


def joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def _derived(seed: int, stream: str) -> int:
    sequence = np.random.SeedSequence([seed % 2**64, zlib.crc32(stream.encode())])
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def _layers_in(key: str, value: object) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield key, value
    elif isinstance(value, list | tuple | dict):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_in(f"{key}/{place}", item)
