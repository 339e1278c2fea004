"""A layer as a file: its settings, and if asked its weights. It holds no code."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

import tfconv as tc
from tfconv.files import PathLike
from tfconv.nn import basic
from tfconv.nn.convolution import Convolution
from tfconv.nn.layer import Layer, joined
from tfconv.nn.recurrent import LSTM
from tfconv.session import session_or_default
from tfconv.storage import Format, InvalidFileError

FORMAT = Format("tfconv layer", 1, ("layer", "input"))

# A few bytes can describe any amount of work: a layer that calls another twice, forty times over.
_MOST_STEPS = 20_000
# These repeat the ops of an LSTM and of a split.
_REPEAT_SETTINGS = ("layers", "num_or_size_splits")
# Building a layer makes a bias with a value for each of these.
_MOST_FEATURES = 2**26
_FEATURE_SETTINGS = ("features", "hidden", "channel_multiplier")
# Of layers and lists inside each other. Building recurses, and this fits any Python's stack.
_MOST_LEVELS = 200

_LAYERS: dict[str, type[Layer]] = {
    kind.__name__: kind
    for kind in (basic.BatchNorm, basic.Dense, basic.Dropout, basic.Sequential, Convolution, LSTM)
}
_ENUMS: dict[str, type[enum.Enum]] = {"Padding": tc.Padding, "DataFormat": tc.DataFormat}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"flatten": basic.flatten} | {
    name: function
    for name in tc.__all__
    if getattr(function := getattr(tc, name), "__module__", "").startswith("tfconv.ops.")
    and not isinstance(function, type)
}


def save(
    layer: Layer, path: PathLike, session: tc.Session | None = None, *, weights: bool = True
) -> None:
    """Writes a layer that `load` can make again, with the session's values unless not `weights`."""
    if not isinstance(layer, Layer):
        raise tc.ArgumentTypeError(f"nn.save takes a layer and then a path, not {layer!r} first")
    variables = layer.variables if weights else {}
    if weights and (session is None or not layer.is_built):
        raise tc.ArgumentError(
            "nn.save: to save weights, call the layer first and pass the session that holds them; "
            "or pass weights=False"
        )
    values = session_or_default(session).read(list(variables.values())) if weights else []
    spec = layer.built.first_input
    details = {"layer": _described(layer, []), "input": spec and [spec.dtype.name, spec.shape]}
    _checked_size(details["layer"], {})
    FORMAT.write(path, dict(zip(variables, values, strict=True)), details)


def load(path: PathLike) -> Layer:
    """The saved layer. Its variables start from the saved weights, or else as a new layer's do."""
    arrays, details = FORMAT.read(path)
    try:
        _checked_size(details["layer"], {})
        if not isinstance(layer := _restored(details["layer"], []), Layer):
            raise TypeError(f"it holds a {type(layer).__name__}")
        parts = dict(layer.walk())
        for key, array in arrays.items():
            owner, _, name = key.rpartition("/")
            parts[owner].built.presets[name] = array
        if details["input"]:
            layer(tc.placeholder(*details["input"]))
    except MemoryError as error:
        raise tc.OutOfMemoryError(f"{path} describes a layer that is too large: {error}") from None
    except (tc.Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidFileError(f"{path} does not describe a layer: {error!r}") from None
    unused = arrays.keys() ^ layer.variables.keys() if arrays else set()
    unused.update(joined(at, name) for at, part in layer.walk() for name in part.built.presets)
    if unused:
        raise InvalidFileError(f"{path} has weights that do not fit its layer: {sorted(unused)}")
    return layer


def _described(value: Any, seen: list[Layer]) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": type(value).__name__, "member": value.name}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple | range):
        return [_described(item, seen) for item in value]
    if value in seen:
        return {"same_as": seen.index(value)}
    if type(value) in _LAYERS.values():
        settings = {name: _described(each, seen) for name, each in _settings(value).items()}
        seen.append(value)
        return {"layer": type(value).__name__, "settings": settings}
    is_partial = isinstance(value, functools.partial) and not value.args
    function, keywords = (value.func, value.keywords) if is_partial else (value, {})
    for name, known in _FUNCTIONS.items():
        if known is function:
            return {
                "function": name,
                "settings": {k: _described(v, seen) for k, v in keywords.items()},
            }
    raise tc.ArgumentError(
        f"nn.save: a file holds no code, so it cannot hold {value!r}; use tfconv's own layers and "
        "ops, with functools.partial for keywords, or keep the values in a checkpoint"
    )


def _settings(layer: Layer) -> dict[str, Any]:
    settings = {
        field.name: getattr(layer, field.name) for field in attrs.fields(type(layer)) if field.init
    }
    if isinstance(layer, Convolution):
        settings |= {"weights": None, "bias": layer.has_bias}
    return settings


class _Size(NamedTuple):
    steps: int = 0
    features: int = 0
    levels: int = 0


def _checked_size(value: Any, seen: dict[int, _Size], depth: int = 0) -> _Size:
    """What building a description takes, with a shared layer counted at each use."""
    if not isinstance(value, list | dict) or (isinstance(value, dict) and "enum" in value):
        return _Size()
    shared = seen[value["same_as"]] if isinstance(value, dict) and "same_as" in value else None
    if depth + (shared.levels if shared else 1) > _MOST_LEVELS:
        raise tc.ArgumentError(
            f"the layers are nested too deeply: a layer's file holds at most {_MOST_LEVELS} levels "
            "of layers and lists; a checkpoint has no such limit"
        )
    if shared:
        return shared
    if isinstance(value, list):
        parts = [_checked_size(item, seen, depth + 1) for item in value]
    else:
        settings = value["settings"]
        counts = {name: max(each, 0) for name, each in settings.items() if isinstance(each, int)}
        copies = max(1, *(counts.get(name, 0) for name in _REPEAT_SETTINGS))
        features = sum(counts.get(name, 0) for name in _FEATURE_SETTINGS)
        parts = [_checked_size(each, seen, depth + 1) for each in settings.values()]
        parts.append(_Size(copies, copies * features))
    size = _Size(
        sum(part.steps for part in parts),
        sum(part.features for part in parts),
        1 + max((part.levels for part in parts), default=0),
    )
    if size.steps > _MOST_STEPS or size.features > _MOST_FEATURES:
        raise tc.ArgumentError(
            f"a layer's file holds at most {_MOST_STEPS} layers and functions, with "
            f"{_MOST_FEATURES} features in all; a checkpoint has no such limit"
        )
    if isinstance(value, dict) and "function" not in value:
        seen[len(seen)] = size
    return size


def _restored(value: Any, seen: list[Layer]) -> Any:
    if isinstance(value, list):
        return [_restored(item, seen) for item in value]
    if not isinstance(value, dict):
        return value
    if "enum" in value:
        return _ENUMS[value["enum"]][value["member"]]
    if "same_as" in value:
        return seen[value["same_as"]]
    settings = {name: _restored(each, seen) for name, each in value["settings"].items()}
    if "function" in value:
        function = _FUNCTIONS[value["function"]]
        return functools.partial(function, **settings) if settings else function
    seen.append(_LAYERS[value["layer"]](**settings))
    return seen[-1]
