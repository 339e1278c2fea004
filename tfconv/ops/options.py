"""The keywords of the convolution builders, and their friendly spellings made canonical."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from tfconv.graph.arrays import as_choice, as_integer, is_sequence
from tfconv.graph.errors import ArgumentError, ArgumentTypeError

# The largest stride, dilation or pad, as in TensorFlow's 32-bit attributes.
MAX_STEP = 2**31 - 1

BOUNDARIES = ("constant", "reflect", "symmetric", "edge", "wrap")
_SPATIAL_LETTERS = {1: "W", 2: "HW", 3: "DHW"}


class Padding(enum.Enum):
    """How an axis of extent n is padded, for a window of `reach` cells and a stride s."""

    VALID = "VALID"  # none: floor((n - reach) / s) + 1 outputs
    SAME = "SAME"  # just enough for ceil(n / s) outputs; the odd cell goes after
    CAUSAL = "CAUSAL"  # reach - 1 before, so that no output reads a later input
    FULL = "FULL"  # reach - 1 on both sides: every overlap of window and input

    def __repr__(self) -> str:
        return str(self)


class DataFormat(enum.Enum):
    CHANNEL_LAST = "CHANNEL_LAST"  # [batch, spatial..., channels]
    CHANNEL_FIRST = "CHANNEL_FIRST"  # [batch, channels, spatial...]

    def __repr__(self) -> str:
        return str(self)

    def split(self, entries: Sequence[Any]) -> tuple[Any, tuple[Any, ...], Any]:
        """The batch, spatial and channel entries of a full-rank sequence."""
        if self is DataFormat.CHANNEL_FIRST:
            return entries[0], tuple(entries[2:]), entries[1]
        return entries[0], tuple(entries[1:-1]), entries[-1]

    def join(self, batch: Any, spatial: Iterable[Any], channels: Any) -> tuple[Any, ...]:
        if self is DataFormat.CHANNEL_FIRST:
            return (batch, channels, *spatial)
        return (batch, *spatial, channels)


# One (before, after) pair for each spatial axis.
Pads = tuple[tuple[int, int], ...]
PaddingLike = Padding | str | int | Sequence[int | Sequence[int]]


class Options(TypedDict, total=False):
    """The keywords that every convolution builder takes."""

    padding: PaddingLike
    data_format: DataFormat | str
    strides: int | Sequence[int]
    dilations: int | Sequence[int]
    boundary: str
    name: str | None
    explicit_paddings: Sequence[int] | None
    use_cudnn_on_gpu: bool


class OpParams(Mapping[str, Any]):
    """An immutable set of builder keywords. In `a | b`, those of `b` win."""

    __slots__ = ("_options",)

    def __init__(self, **options: Unpack[Options]) -> None:
        check_keywords("OpParams", options)
        self._options = {keyword: _frozen(value) for keyword, value in options.items()}

    def __getitem__(self, keyword: str) -> Any:
        return self._options[keyword]

    def __getattr__(self, keyword: str) -> Any:
        """The keyword's value, or None if it is not set."""
        if keyword not in Options.__optional_keys__:
            raise AttributeError(f"OpParams has no keyword {keyword!r}")
        return self.get(keyword)

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __or__(self, other: OpParams) -> OpParams:
        if not isinstance(other, OpParams):
            return NotImplemented
        return OpParams(**self._options | other._options)

    def __repr__(self) -> str:
        return f"OpParams({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if is_sequence(value) else value


def check_keywords(kind: str, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword not in Options.__optional_keys__:
            known = ", ".join(Options.__annotations__)
            raise ArgumentTypeError(f"{kind}: unknown keyword {keyword!r}; the options are {known}")


def parse_data_format(kind: str, value: object, rank: int) -> DataFormat:
    if isinstance(value, DataFormat):
        return value
    spellings = dict(DataFormat.__members__)
    if letters := _SPATIAL_LETTERS.get(rank):
        spellings[f"N{letters}C"] = DataFormat.CHANNEL_LAST
        spellings[f"NC{letters}"] = DataFormat.CHANNEL_FIRST
    if isinstance(value, str) and value.upper() in spellings:
        return spellings[value.upper()]
    raise ArgumentError(
        f"{kind}: data_format {value!r} does not describe {rank}-D data; "
        f"use one of {', '.join(spellings)}"
    )


def parse_steps(what: str, value: Any, rank: int, data_format: DataFormat) -> tuple[int, ...]:
    """Strides or dilations, one for each spatial axis."""
    if not is_sequence(value):
        return (_in_range(value, 1, what),) * rank
    steps = tuple(_in_range(entry, 1, what) for entry in value)
    if len(steps) == rank:
        return steps
    if len(steps) != rank + 2:
        raise ArgumentError(
            f"{what} {list(steps)} has {len(steps)} entries; give one int, {rank} (one per "
            f"spatial axis) or {rank + 2} (in data_format order)"
        )
    batch, spatial, channels = data_format.split(steps)
    if batch != 1 or channels != 1:
        raise ArgumentError(
            f"{what} {list(steps)} must be 1 on the batch and channel axes of {data_format}"
        )
    return spatial


def parse_padding(
    kind: str, value: Any, explicit: Any, rank: int, data_format: DataFormat
) -> Padding | Pads:
    word = value.upper() if isinstance(value, str) else None
    if word == "EXPLICIT":
        return _parse_explicit(f"{kind}: explicit_paddings", explicit, rank, data_format)
    if explicit is not None and (not is_sequence(explicit) or len(explicit)):
        raise ArgumentError(f"{kind}: explicit_paddings needs padding='EXPLICIT', not {value!r}")
    if isinstance(value, Padding):
        return value
    what = f"{kind}: padding"
    if word is not None:
        if word not in Padding.__members__:
            raise ArgumentError(
                f"{what} {value!r} is not one of {', '.join(Padding.__members__)} or EXPLICIT"
            )
        return Padding[word]
    if not is_sequence(value):
        return (_parse_pair(what, value),) * rank
    if len(value) != rank:
        raise ArgumentError(
            f"{what} {value!r} has {len(value)} entries; give {rank}, an int or a (before, after) "
            f"pair for each spatial axis, as in {[(1, 2)] * rank}"
        )
    return tuple(_parse_pair(what, entry) for entry in value)


def _parse_pair(what: str, value: Any) -> tuple[int, int]:
    pair = value if is_sequence(value) else (value, value)
    if len(pair) != 2:
        raise ArgumentError(f"{what} has the entry {value!r}, which is no (before, after) pair")
    return _in_range(pair[0], 0, what), _in_range(pair[1], 0, what)


def _parse_explicit(what: str, value: Any, rank: int, data_format: DataFormat) -> Pads:
    count = 2 * (rank + 2)
    if not is_sequence(value) or len(value) != count:
        raise ArgumentError(
            f"{what} must be {count} ints, before and after for each axis in data_format order, "
            f"not {value!r}"
        )
    pairs = [_parse_pair(what, value[start : start + 2]) for start in range(0, count, 2)]
    batch, spatial, channels = data_format.split(pairs)
    if any(batch + channels):
        raise ArgumentError(
            f"{what} {value!r} must be 0 on the batch and channel axes of {data_format}"
        )
    return spatial


def parse_boundary(kind: str, value: object, padding: Padding | Pads) -> str:
    boundary = as_choice(value, BOUNDARIES, f"{kind}: boundary")
    if boundary != "constant" and padding is Padding.VALID:
        raise ArgumentError(
            f"{kind}: boundary {value!r} has nothing to fill with VALID padding; try padding='SAME'"
        )
    return boundary


def _in_range(value: object, lowest: int, what: str) -> int:
    number = as_integer(value, what)
    if not lowest <= number <= MAX_STEP:
        raise ArgumentError(f"{what} must be between {lowest} and {MAX_STEP}, not {number}")
    return number
