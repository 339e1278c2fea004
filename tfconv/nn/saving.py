"""A layer as a file: its settings, and if asked its weights. It holds no code."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import tfconv as tc
from tfconv.files import Format, InvalidFileError, PathLike
from tfconv.nn import basic
from tfconv.nn.convolution import Convolution
from tfconv.nn.layer import Layer, joined
from tfconv.nn.recurrent import LSTM
from tfconv.session import session_or_default

FORMAT = Format("tfconv layer", 1)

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
    variables = layer.variables if weights else {}
    if weights and (session is None or not layer.is_built):
        raise tc.ArgumentError(
            "nn.save: to save weights, call the layer first and pass the session that holds them; "
            "or pass weights=False"
        )
    values = session_or_default(session).read(list(variables.values())) if weights else []
    spec = layer.built.first_input
    details = {"layer": _described(layer, []), "input": spec and [spec.dtype.name, spec.shape]}
    FORMAT.write(path, dict(zip(variables, values, strict=True)), details)


def load(path: PathLike) -> Layer:
    """The saved layer. Its variables start from the saved weights, or else as a new layer's do."""
    arrays, details = FORMAT.read(path)
    try:
        layer: Layer = _restored(details["layer"], [])
        parts = dict(layer.walk())
        for key, array in arrays.items():
            owner, _, name = key.rpartition("/")
            parts[owner].built.presets[name] = array
        if details["input"]:
            layer(tc.placeholder(*details["input"]))
    except (tc.Error, LookupError, TypeError) as error:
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
    if isinstance(value, list | tuple):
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
