"""The LSTM layer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tfconv as tc
from tfconv.graph.arrays import as_array, as_count, as_flag, as_fraction, as_integer
from tfconv.graph.tensor import Tensor, apply
from tfconv.nn.basic import Dropout
from tfconv.nn.fields import setting
from tfconv.nn.initializers import Initializer, as_initializer
from tfconv.nn.layer import Layer, weights_dtype
from tfconv.ops.array import SameShape, as_floating, as_type, of_one_dtype
from tfconv.ops.recurrence import GATES, PEEPING
from tfconv.ops.shaping import as_sizes, extents
from tfconv.ops.sources import TensorLike

_PYTORCH_KEY = re.compile(r"(weight_ih|weight_hh|bias_ih|bias_hh)_l(\d+)(_reverse)?")


def _as_peepholes(value: Any, what: str) -> int:
    count = 4 * value if isinstance(value, bool) else as_integer(value, what)
    if count not in PEEPING:
        raise tc.ArgumentError(f"{what} must be False, True or 3, not {value!r}")
    return count


@attrs.define(eq=False, slots=False)
class LSTM(Layer):
    """Layers of `tc.lstm`. Each reads the one before, with its directions side by side.

    Call it as `layer(x, training=False, lengths=None, initial_state=None)`. A state is a pair
    (h, c), each [layers, directions, batch, hidden].

    Args:
        return_sequences: otherwise the result is [batch, directions * hidden], each direction's
            output at the last step that it takes.
        return_state: makes the result (output, final state).
        dropout: the rate between layers, in training.
        peepholes: True gives all four gates one; 3 leaves out the cell gate, as ONNX does.
    """

    hidden: int = setting(as_count, "LSTM: hidden")
    layers: int = setting(as_count, "LSTM: layers", default=1)
    bidirectional: bool = setting(as_flag, "LSTM: bidirectional", default=False, kw_only=True)
    batch_first: bool = setting(as_flag, "LSTM: batch_first", default=True, kw_only=True)
    return_sequences: bool = setting(as_flag, "LSTM: return_sequences", default=True, kw_only=True)
    return_state: bool = setting(as_flag, "LSTM: return_state", default=False, kw_only=True)
    dropout: float = setting(as_fraction, "LSTM: dropout", default=0.0, kw_only=True)
    bias: bool = setting(as_flag, "LSTM: bias", default=True, kw_only=True)
    peepholes: int = setting(_as_peepholes, "LSTM: peepholes", default=False, kw_only=True)
    initializer: Initializer = attrs.field(
        default="glorot_uniform", kw_only=True, converter=as_initializer
    )

    def __attrs_post_init__(self) -> None:
        self.dropouts = [Dropout(self.dropout) for _ in range(self.layers - 1) if self.dropout]
        self._given: dict[str, np.ndarray] = {}

    @classmethod
    def from_pytorch(
        cls, state_dict: Mapping[str, ArrayLike], *, batch_first: bool, **options: Any
    ) -> Self:
        """From that of a `torch.nn.LSTM`, which does not tell `batch_first`. Its biases add up."""
        if not isinstance(state_dict, Mapping) or any(
            getattr(value, "requires_grad", False) for value in state_dict.values()
        ):
            raise tc.ArgumentTypeError("LSTM.from_pytorch takes the result of module.state_dict()")
        odd = [key for key in state_dict if not _PYTORCH_KEY.fullmatch(key)]
        if odd or not state_dict:
            raise tc.ArgumentError(
                f"LSTM.from_pytorch takes the state of one LSTM without projections, unlike {odd}"
            )
        arrays = {key: as_array(value, key) for key, value in state_dict.items()}
        ends = sorted({(int(m[2]), m[3] or "") for m in map(_PYTORCH_KEY.fullmatch, arrays) if m})
        weights = []
        try:
            for end in (f"_l{layer}{direction}" for layer, direction in ends):
                weights += [arrays[f"weight_ih{end}"].T, arrays[f"weight_hh{end}"].T]
                if "bias_ih_l0" in arrays:
                    weights.append(arrays[f"bias_ih{end}"] + arrays[f"bias_hh{end}"])
        except KeyError as error:
            raise tc.ArgumentError(f"LSTM.from_pytorch: the state lacks {error}") from None
        bidirectional = "weight_ih_l0_reverse" in arrays
        return cls.from_keras(
            weights, bidirectional=bidirectional, batch_first=batch_first, **options
        )

    @classmethod
    def from_keras(
        cls, weights: Sequence[ArrayLike], *, bidirectional: bool = False, **options: Any
    ) -> Self:
        """From `get_weights()` of an LSTM, of a Bidirectional one, or of a stack of either."""
        arrays = [as_array(each, "LSTM: weights") for each in weights]
        has_bias, directions = any(array.ndim == 1 for array in arrays), 1 + bool(bidirectional)
        kinds = ("weights", "recurrent_weights", "bias")[: 2 + has_bias]
        layers, rest = divmod(len(arrays), len(kinds) * directions)
        try:
            if rest or not layers:
                raise ValueError(f"each layer has {len(kinds) * directions}")
            layer = cls(
                len(arrays[1]), layers, bidirectional=bidirectional, bias=has_bias, **options
            )
            for number, kind in itertools.product(range(layers), kinds):
                own = arrays[kinds.index(kind) :: len(kinds)][number * directions :][:directions]
                if number and kind == "weights" and len(own[0]) != directions * layer.hidden:
                    raise ValueError(f"layer {number} does not read the last; check bidirectional")
                gates = [each.reshape(*each.shape[:-1], len(GATES), layer.hidden) for each in own]
                layer._given[f"l{number}_{kind}"] = np.stack(gates, -3)
        except tc.ArgumentError:  # an option's, not the weights'
            raise
        except ValueError as error:
            shapes = [list(array.shape) for array in arrays]
            raise tc.ShapeError(f"LSTM: weights of shapes {shapes} do not fit: {error}") from None
        return layer

    def forward(
        self, x: Tensor, training: bool, lengths: TensorLike | None = None,
        initial_state: Sequence[TensorLike] | None = None,
    ) -> Any:  # fmt: skip
        dtype = as_floating(x, "LSTM: x").dtype
        states, finals = self._initial_states(x, initial_state), []
        x = as_type(x, weights_dtype(x))
        for number in range(self.layers):
            if number and self.dropouts:
                x = self.dropouts[number - 1](x, training)
            x, *final = tc.lstm(
                x, **self._parameters(number, x), lengths=lengths, batch_first=self.batch_first,
                initial_state=[as_type(each[number], x.dtype) for each in states] or None,
                direction="bidirectional" if self.bidirectional else "forward",
            )  # fmt: skip
            finals.append(final)
        output = as_type(x if self.return_sequences else tc.concat(list(finals[-1][0]), 1), dtype)
        if not self.return_state:
            return output
        return output, tuple(as_type(tc.stack(each), dtype) for each in zip(*finals, strict=True))

    def _initial_states(self, x: Tensor, given: Sequence[TensorLike] | None) -> list[Tensor]:
        if given is None:
            return []
        if not isinstance(given, list | tuple) or len(given) != 2 or x.ndim != 3:
            raise tc.ShapeError("LSTM: initial_state must be a pair, (h, c), and x of rank 3")
        _, *states = of_one_dtype("LSTM", {"x": x, "h": given[0], "c": given[1]})
        batch = extents(x)[0 if self.batch_first else 1]
        sizes = as_sizes([self.layers, 1 + self.bidirectional, batch, self.hidden], "LSTM")
        check = SameShape("LSTM: an initial state", "[layers, directions, batch, hidden]")
        return [apply(check, [state, sizes]).output() for state in states]

    def _parameters(self, number: int, x: Tensor) -> dict[str, Any]:
        gates = (1 + self.bidirectional, len(GATES), self.hidden)
        inputs = {"weights": self.known_extent(x, -1), "recurrent_weights": self.hidden}
        initial: dict[str, Any] = {}
        for kind, rows in inputs.items():
            shape, fans = (rows, *gates), (rows, len(GATES) * self.hidden)
            initial[kind] = self.draw(self.initializer, shape, x.dtype, fans, f"{kind}{number}")
        if self.bias:
            # A new cell remembers, which lets gradients reach far back from the start.
            initial["bias"] = np.zeros(gates, x.dtype)
            initial["bias"][:, GATES.index("forget")] = 1
        if self.peepholes:
            initial["peepholes"] = np.zeros((gates[0], self.peepholes, self.hidden), x.dtype)
        parameters = {}
        for kind, value in initial.items():
            name = f"l{number}_{kind}"
            first = tc.constant(self._given[name], x.dtype) if name in self._given else value
            parameters[kind] = as_type(self.variable(name, first), x.dtype)
        return parameters
