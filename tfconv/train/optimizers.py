"""Optimizers. They build ordinary ops, which lowering fuses into one pass over each variable."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

import tfconv as tc
from tfconv.autodiff import backpropagate
from tfconv.graph.arrays import as_amount, as_flag, as_fraction, as_number, is_sequence
from tfconv.graph.dtypes import is_floating
from tfconv.graph.spec import known
from tfconv.graph.tensor import Node, Tensor, apply, ordered
from tfconv.nn.fields import setting
from tfconv.nn.layer import weights_dtype
from tfconv.ops.array import SameShape, as_type, of_one_dtype
from tfconv.ops.sources import TensorLike
from tfconv.ops.state import Variable, as_variable, variables_of
from tfconv.ops.training import Statistic, statistics_of
from tfconv.train.naming import Variables, listed_variables

# A number, a 0-d tensor, or a function from the count of earlier steps to either.
LearningRate = float | Tensor | Callable[[Tensor], TensorLike]
Slots = dict[str, Tensor]

_DOUBLE = np.dtype(np.float64)


def _as_limit(value: Any, what: str) -> float | None:
    if value is not None and not as_number(value, what) > 0:
        raise tc.ArgumentError(f"{what} must be above 0, not {value}")
    return None if value is None else float(value)


def _as_bounds(value: Any) -> tuple[float, float] | None:
    if not is_sequence(value):
        limit = _as_limit(value, "clip_value")
        return None if limit is None else (-limit, limit)
    bounds = [as_number(each, "clip_value") for each in value]
    if len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise tc.ArgumentError(f"clip_value must be a number or a rising pair, not {value!r}")
    return bounds[0], bounds[1]


def _as_rate(value: LearningRate) -> Tensor | Callable[[Tensor], TensorLike]:
    if isinstance(value, Tensor) or callable(value):
        return value
    return tc.variable(as_amount(value, "learning_rate"), "learning_rate", trainable=False)


class _Step(NamedTuple):
    """What all of one step's updates share, in float64."""

    rate: Tensor
    number: Tensor  # from 1


@attrs.frozen(eq=False)
class Optimizer(abc.ABC):
    """What all optimizers take. A gradient g becomes rescale * clip(g) + l1 * sign(w) + l2 * w.

    An optimizer is immutable. What may change is in variables, and so in each session: a number
    given as `learning_rate`, the switch `clipping`, `iterations`, and each variable's `slots`.

    Args:
        learning_rate: a number, a 0-d tensor, or a function from `iterations` to one of those.
        clip_value: a limit on each cell's magnitude, or a (min, max) pair.
        clip_norm: a limit on each gradient's L2 norm, which is scaled down to meet it.
        clip_global_norm: the same for the norm of all gradients together.
        global_norm: a number or a tensor to use in place of that norm.
    """

    learning_rate: Any = attrs.field(default=1e-3, converter=_as_rate)
    rescale: float = setting(as_number, "rescale", default=1.0, kw_only=True)
    clip_value: Any = attrs.field(default=None, converter=_as_bounds, kw_only=True)
    clip_norm: float | None = setting(_as_limit, "clip_norm", default=None, kw_only=True)
    clip_global_norm: float | None = setting(
        _as_limit, "clip_global_norm", default=None, kw_only=True
    )
    global_norm: TensorLike | None = attrs.field(default=None, kw_only=True)
    l1: float = setting(as_amount, "l1", default=0.0, kw_only=True)
    l2: float = setting(as_amount, "l2", default=0.0, kw_only=True)

    iterations: Tensor = attrs.field(
        init=False, repr=False, factory=lambda: tc.variable(np.int64(0), "iterations", False)
    )
    clipping: Tensor = attrs.field(
        init=False, repr=False, factory=lambda: tc.variable(True, "clipping", False)
    )
    _slots: dict[Tensor, Slots] = attrs.field(init=False, repr=False, factory=dict)

    def __attrs_post_init__(self) -> None:
        if [self.clip_value, self.clip_norm, self.clip_global_norm].count(None) < 2:
            raise tc.ArgumentError("give only one of clip_value, clip_norm and clip_global_norm")
        if self.global_norm is not None and self.clip_global_norm is None:
            raise tc.ArgumentError("global_norm is compared with clip_global_norm; give that too")

    @property
    @abc.abstractmethod
    def slot_names(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def _descend(self, w: Tensor, g: Tensor, slots: Slots, step: _Step) -> Tensor:
        """The variable's next value. It replaces each of `slots` by its own."""

    def minimize(self, loss: Tensor, variables: Variables | None = None) -> Node:
        """One step down the sum of `loss`, which also updates the running statistics under it.

        By default it trains all the variables that it can. Either way, it leaves alone those that
        are not trainable and those that no gradient reaches.
        """
        if not isinstance(loss, Tensor):
            raise tc.ArgumentTypeError(f"minimize: loss must be a tensor, not {loss!r}")
        candidates = variables_of([loss]) if variables is None else listed_variables(variables)
        sources = [each for each in candidates if is_trainable(each)]
        totals = backpropagate(loss, sources)
        step = self.apply({each: totals[each] for each in sources if each in totals})
        return tc.group(step, track(statistics_of(ordered([loss.node]))))

    def apply(self, gradients: Mapping[Tensor, TensorLike]) -> Node:
        """One step along gradients of the caller's own, by variable."""
        if not gradients:
            raise tc.ArgumentError(
                "there is nothing to train: no gradient reaches a trainable floating-point variable"
            )
        prepared = self._clipped({v: _as_gradient(v, g) for v, g in gradients.items()})
        step = _Step(self.rate(), tc.cast(self.iterations, _DOUBLE) + 1)
        updates = [tc.assign_add(self.iterations, 1)]
        for variable, gradient in prepared.items():
            w, stored = as_type(variable, gradient.dtype), self.slots(variable)
            following = dict(stored)
            w = self._descend(w, self._regularised(w, gradient), following, step)
            updates.append(tc.assign(variable, as_type(w, variable.dtype)))
            updates += map(tc.assign, stored.values(), following.values())
        return tc.group(updates)

    def slots(self, variable: Tensor) -> Slots:
        """The variables that hold the optimizer's state for this one. They start as zeros."""
        as_variable(variable, "slots: variable")
        if variable not in self._slots:
            zeros = tc.broadcast_to(
                np.zeros((), weights_dtype(variable)), known(variable.spec.shape)
            )
            self._slots[variable] = {
                name: tc.variable(zeros, f"{variable.name}/{name}", trainable=False)
                for name in self.slot_names
            }
        return dict(self._slots[variable])

    def state(self, variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All its own variables by name, with the slots that it has for these."""
        own = {"iterations": self.iterations, "clipping": self.clipping}
        if isinstance(self.learning_rate, Tensor) and type(self.learning_rate.op) is Variable:
            own["learning_rate"] = self.learning_rate
        for path, variable in variables.items():
            own |= {f"{path}/{name}": slot for name, slot in self._slots.get(variable, {}).items()}
        return own

    def rate(self) -> Tensor:
        """The learning rate of the next step."""
        given = self.learning_rate
        rate = tc.cast(given(self.iterations) if callable(given) else given, _DOUBLE)
        if rate.ndim:
            raise tc.ShapeError(f"learning_rate must be a scalar, not {list(rate.spec.shape)}")
        return rate

    def _clipped(self, gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        def factor(norm: Tensor, limit: float) -> Tensor:
            return tc.where(self.clipping, tc.minimum(limit / norm, 1), 1)

        def norm(tensors: Iterable[Tensor]) -> Tensor:
            return tc.sqrt(sum(tc.reduce_sum(tc.square(as_type(g, _DOUBLE))) for g in tensors))

        if self.clip_value:
            low, high = self.clip_value
            bounds = (
                tc.where(self.clipping, low, -math.inf),
                tc.where(self.clipping, high, math.inf),
            )
            return {
                v: tc.clip(g, _like(g, bounds[0]), _like(g, bounds[1]))
                for v, g in gradients.items()
            }
        if limit := self.clip_norm:
            return {v: g * _like(g, factor(norm([g]), limit)) for v, g in gradients.items()}
        if limit := self.clip_global_norm:
            given = self.global_norm
            whole = norm(gradients.values()) if given is None else tc.cast(given, _DOUBLE)
            shared = factor(whole, limit)
            return {v: g * _like(g, shared) for v, g in gradients.items()}
        return gradients

    def _regularised(self, w: Tensor, g: Tensor) -> Tensor:
        if self.rescale != 1:
            g *= self.rescale
        if self.l1:
            g += self.l1 * tc.sign(w)
        return g + self.l2 * w if self.l2 else g


@attrs.frozen(eq=False)
class SGD(Optimizer):
    """m = momentum * m + rate * g; w -= m.

    With `nesterov`: m = momentum * m + g; w -= rate * (g + momentum * m).
    """

    learning_rate: Any = attrs.field(default=0.01, converter=_as_rate)
    momentum: float = setting(as_fraction, "momentum", default=0.0)
    nesterov: bool = setting(as_flag, "nesterov", default=False)

    @property
    def slot_names(self) -> Sequence[str]:
        return ("momentum",) if self.momentum else ()

    def _descend(self, w: Tensor, g: Tensor, slots: Slots, step: _Step) -> Tensor:
        rate = _like(w, step.rate)
        if not self.momentum:
            return w - rate * g
        m = slots["momentum"] = self.momentum * slots["momentum"] + (
            g if self.nesterov else rate * g
        )
        return w - (rate * (g + self.momentum * m) if self.nesterov else m)


@attrs.frozen(eq=False)
class Adam(Optimizer):
    """w -= rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon), as in TensorFlow.

    m and v are running means of g and g**2. `amsgrad` uses the largest v so far.
    """

    beta1: float = setting(as_fraction, "beta1", default=0.9)
    beta2: float = setting(as_fraction, "beta2", default=0.999)
    epsilon: float = setting(as_amount, "epsilon", default=1e-8)
    amsgrad: bool = setting(as_flag, "amsgrad", default=False)

    @property
    def slot_names(self) -> Sequence[str]:
        return ("mean", "mean_square", "largest_mean_square")[: 3 if self.amsgrad else 2]

    def _descend(self, w: Tensor, g: Tensor, slots: Slots, step: _Step) -> Tensor:
        m = slots["mean"] = _blended(slots["mean"], g, self.beta1)
        v = slots["mean_square"] = _blended(slots["mean_square"], g * g, self.beta2)
        if self.amsgrad:
            v = slots["largest_mean_square"] = tc.maximum(slots["largest_mean_square"], v)
        correction = tc.sqrt(1 - self.beta2**step.number) / (1 - self.beta1**step.number)
        return w - _like(w, step.rate * correction) * m / (tc.sqrt(v) + self.epsilon)


@attrs.frozen(eq=False)
class AdamW(Adam):
    """Adam, and also w -= rate * weight_decay * w."""

    weight_decay: float = setting(as_amount, "weight_decay", default=0.01, kw_only=True)

    def _descend(self, w: Tensor, g: Tensor, slots: Slots, step: _Step) -> Tensor:
        return super()._descend(w - _like(w, step.rate * self.weight_decay) * w, g, slots, step)


@attrs.frozen(eq=False)
class RMSProp(Optimizer):
    """m = momentum * m + rate * g / (sqrt(n) + epsilon); w -= m.

    n is a running mean of g**2 that keeps the share `alpha`. `centered` subtracts the square of
    such a mean of g.
    """

    alpha: float = setting(as_fraction, "alpha", default=0.99)
    epsilon: float = setting(as_amount, "epsilon", default=1e-8)
    momentum: float = setting(as_fraction, "momentum", default=0.0)
    centered: bool = setting(as_flag, "centered", default=False)

    @property
    def slot_names(self) -> Sequence[str]:
        return ("mean_square", *["mean"] * self.centered, *["momentum"] * bool(self.momentum))

    def _descend(self, w: Tensor, g: Tensor, slots: Slots, step: _Step) -> Tensor:
        n = slots["mean_square"] = _blended(slots["mean_square"], g * g, self.alpha)
        if self.centered:
            mean = slots["mean"] = _blended(slots["mean"], g, self.alpha)
            n = tc.relu(n - mean * mean)  # rounding can take a steady gradient's below 0
        change = _like(w, step.rate) * g / (tc.sqrt(n) + self.epsilon)
        if self.momentum:
            change = slots["momentum"] = self.momentum * slots["momentum"] + change
        return w - change


def is_trainable(variable: Tensor) -> bool:
    return as_variable(variable, "each variable").trainable and is_floating(variable.dtype)


def track(statistics: Iterable[Statistic]) -> list[Tensor]:
    """The updates of running statistics. A layer that is used twice takes both batches in turn."""
    following: dict[Tensor, Tensor] = {}
    for variable, value, momentum in statistics:
        following[variable] = _blended(following.get(variable, variable), value, momentum)
    return list(map(tc.assign, following, following.values()))


def _blended(mean: Tensor, value: Tensor, kept: float) -> Tensor:
    return kept * mean + (1 - kept) * value


def _like(tensor: Tensor, scalar: Tensor) -> Tensor:
    return as_type(scalar, tensor.dtype)


def _as_gradient(variable: Tensor, gradient: TensorLike) -> Tensor:
    if not is_trainable(variable):
        raise tc.ArgumentError(f"apply: {variable!r} is not trainable")
    _, tensor = of_one_dtype("apply", {"the variable": variable, "its gradient": gradient})
    check = SameShape(f"apply: the gradient for {variable.name!r}", "that variable")
    return as_type(apply(check, [tensor, tc.shape(variable)]).output(), weights_dtype(variable))
