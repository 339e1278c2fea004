"""The losses. Each takes predictions and then labels, and computes half precision in float32.

`weights` multiply the elements before the reduction: a number, an array over the leading axes (one
for each sample, say), or an array of full rank that broadcasts. `reduction` is "mean", "sum",
"max", "min" or "none". A mean divides by the number of elements, whatever their weights; a loss
over an `axis` of classes is first summed along it.
"""

from __future__ import annotations

from collections.abc import Callable

import tfconv as tc
from tfconv.graph.arrays import as_axis, as_choice, as_fraction, as_number
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import SameShape, as_floating, as_tensor, as_type, widened
from tfconv.ops.one_hot import OneHot
from tfconv.ops.shaping import Size, as_sizes, extent
from tfconv.ops.sources import TensorLike

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": tc.reduce_mean,
    "sum": tc.reduce_sum,
    "max": tc.reduce_max,
    "min": tc.reduce_min,
    "none": tc.identity,
}


def mean_absolute_error(
    predictions: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """|y - t|."""
    loss = _Loss("mean_absolute_error", predictions, labels)
    return loss.reduced(abs(loss.y - loss.t), weights, reduction)


def mean_squared_error(
    predictions: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """(y - t)**2."""
    loss = _Loss("mean_squared_error", predictions, labels)
    return loss.reduced(tc.square(loss.y - loss.t), weights, reduction)


def softmax_cross_entropy(
    logits: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean", label_smoothing: float = 0.0, axis: int = -1,
) -> Tensor:  # fmt: skip
    """-t * log_softmax(y). Labels are probabilities, or whole numbers without the class axis."""
    loss = _Loss("softmax_cross_entropy", logits, labels, axis)
    t = loss.smoothed(label_smoothing)
    # A class that is masked by a logit of minus infinity costs nothing.
    logarithms = tc.where(tc.equal(t, 0), 0, tc.log_softmax(loss.y, axis))
    return loss.reduced(-t * logarithms, weights, reduction)


def sigmoid_cross_entropy(
    logits: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """max(y, 0) - y * t + log(1 + exp(-|y|))."""
    loss = _Loss("sigmoid_cross_entropy", logits, labels)
    y, t = loss.y, loss.smoothed(label_smoothing)
    # Both corners take the same side at 0, so that their slopes there add up to the true one.
    cells = tc.where(y < 0, -y * t, y * (1 - t)) + tc.log1p(tc.exp(tc.where(y < 0, y, -y)))
    return loss.reduced(cells, weights, reduction)


def categorical_cross_entropy(
    probabilities: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean", label_smoothing: float = 0.0, axis: int = -1,
) -> Tensor:  # fmt: skip
    """-t * log(y). Labels are probabilities, or whole numbers without the class axis."""
    loss = _Loss("categorical_cross_entropy", probabilities, labels, axis)
    t = loss.smoothed(label_smoothing)
    return loss.reduced(-t * tc.log(tc.where(tc.equal(t, 0), 1, loss.y)), weights, reduction)


def hinge(
    predictions: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """max(0, 1 - y) where t is 1, and max(0, 1 + y) where it is 0 or -1."""
    loss = _Loss("hinge", predictions, labels)
    return loss.reduced(tc.relu(1 - (2 * tc.relu(loss.t) - 1) * loss.y), weights, reduction)


def huber(
    predictions: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean", delta: float = 1.0,
) -> Tensor:  # fmt: skip
    """r**2 / 2 up to r = |y - t| = delta, and delta * (r - delta / 2) from there on."""
    loss = _Loss("huber", predictions, labels)
    if not (delta := as_number(delta, "huber: delta")) > 0:
        raise tc.ArgumentError(f"huber: delta must be above 0, not {delta}")
    error = loss.y - loss.t
    near = tc.clip(error, -delta, delta)
    return loss.reduced(near * (error - near * 0.5), weights, reduction)


def cosine_distance(
    predictions: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean", axis: int = -1,
) -> Tensor:  # fmt: skip
    """1 - the sum of y * t along `axis`. Neither is normalised here."""
    loss = _Loss("cosine_distance", predictions, labels, axis)
    return loss.reduced(1 - tc.reduce_sum(loss.y * loss.t, axis, keepdims=True), weights, reduction)


def log_loss(
    probabilities: TensorLike, labels: TensorLike, *, weights: TensorLike | None = None,
    reduction: str = "mean", epsilon: float = 1e-7,
) -> Tensor:  # fmt: skip
    """-t * log(y + epsilon) - (1 - t) * log(1 - y + epsilon)."""
    loss = _Loss("log_loss", probabilities, labels)
    y, t, epsilon = loss.y, loss.t, as_number(epsilon, "log_loss: epsilon")
    cells = -t * tc.log(y + epsilon) - (1 - t) * tc.log(1 - y + epsilon)
    return loss.reduced(cells, weights, reduction)


class _Loss:
    """Predictions `y` and labels `t`, of one shape and dtype."""

    def __init__(
        self, kind: str, predictions: TensorLike, labels: TensorLike, axis: int | None = None
    ) -> None:
        self._kind = kind
        self.y = y = widened(as_floating(predictions, f"{kind}: the predictions"))
        self._axis = None if axis is None else as_axis(axis, y.ndim, f"{kind}: axis")
        t = as_tensor(labels, f"{kind}: labels")
        if self._axis is not None and t.dtype.kind in "iu" and t.ndim == y.ndim - 1:
            classes = as_sizes([self._classes], kind)
            t = apply(OneHot(kind, self._axis), [t, classes]).output()
        # Labels that broadcast, as [n] does against [n, 1], would give a wrong loss in silence.
        t = apply(SameShape(f"{kind}: labels", "the predictions"), [t, tc.shape(y)]).output()
        self.t = self._real(t, "labels")

    @property
    def _classes(self) -> Size:
        return 2 if self._axis is None else extent(self.y, self._axis)

    def _real(self, tensor: Tensor, what: str) -> Tensor:
        if tensor.dtype.kind == "c":
            raise tc.DTypeError(f"{self._kind}: {what} must be real, not {tensor.dtype}")
        return as_type(tensor, self.y.dtype)

    def smoothed(self, share: float) -> Tensor:
        if not (share := as_fraction(share, f"{self._kind}: label_smoothing")):
            return self.t
        return self.t * (1 - share) + share / tc.cast(self._classes, self.y.dtype)

    def reduced(self, cells: Tensor, weights: TensorLike | None, reduction: str) -> Tensor:
        reduce = _REDUCTIONS[as_choice(reduction, _REDUCTIONS, f"{self._kind}: reduction")]
        if weights is not None:
            factors = self._aligned(as_tensor(weights, f"{self._kind}: weights"))
            cells = tc.broadcast_to(factors, tc.shape(cells)) * cells
        return reduce(cells if self._axis is None else tc.reduce_sum(cells, self._axis))

    def _aligned(self, weights: Tensor) -> Tensor:
        if weights.ndim > self.y.ndim:
            raise tc.ShapeError(
                f"{self._kind}: weights have shape {list(weights.spec.shape)}, with more axes "
                f"than the predictions' {list(self.y.spec.shape)}"
            )
        axes = [axis for axis in range(self.y.ndim) if axis != self._axis]
        added = sorted(set(range(self.y.ndim)) - set(axes[: weights.ndim]))
        is_whole = weights.ndim == self.y.ndim
        return self._real(weights if is_whole else tc.expand_dims(weights, added), "weights")
