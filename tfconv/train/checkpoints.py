"""Checkpoints: all that a session needs to go on training as if it had never stopped."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfconv.files import Format, InvalidFileError, PathLike
from tfconv.graph.errors import ArgumentError, ArgumentTypeError
from tfconv.graph.tensor import Tensor
from tfconv.session import Session
from tfconv.train.naming import Variables, named_variables
from tfconv.train.optimizers import Optimizer, is_trainable

FORMAT = Format("tfconv checkpoint", 1)

_MODEL, _OPTIMIZER = "variables/", "optimizer/"
_MOST_LISTED = 8


def save_checkpoint(
    path: PathLike, session: Session, model: Variables, optimizer: Optimizer | None = None
) -> None:
    """Writes the session's values. A failure or a crash leaves an earlier file as it was.

    `model` is a layer, or a list or a dict of variables and layers.
    """
    variables = _contents(session, named_variables(model), optimizer)
    values = session.read(list(variables.values()))
    details = {"random_step": session.step, "optimizer": optimizer and type(optimizer).__name__}
    FORMAT.write(path, dict(zip(variables, values, strict=True)), details)


def load_checkpoint(
    path: PathLike, session: Session, model: Variables, optimizer: Optimizer | None = None
) -> None:
    """Gives the session the saved values, or changes nothing if any does not fit.

    Without an `optimizer`, the saved one's state is left aside.
    """
    arrays, details = FORMAT.read(path)
    named = named_variables(model)
    if optimizer is None:
        arrays = {key: array for key, array in arrays.items() if key.startswith(_MODEL)}
    elif details["optimizer"] != type(optimizer).__name__:
        raise InvalidFileError(
            f"{path} holds the state of {details['optimizer'] or 'no optimizer'}, not of "
            f"{type(optimizer).__name__}; leave the optimizer out to load the model alone"
        )
    else:
        # Slots are made by the first `minimize`, which may be yet to come.
        with_slots = {key.rpartition("/")[0] for key in arrays}
        for name, variable in named.items():
            if _OPTIMIZER + name in with_slots and is_trainable(variable):
                optimizer.slots(variable)
    variables = _contents(session, named, optimizer)
    if faults := _mismatches(arrays, variables):
        more = f"; and {len(faults) - _MOST_LISTED} more" if len(faults) > _MOST_LISTED else ""
        raise InvalidFileError(f"{path} does not fit: {'; '.join(faults[:_MOST_LISTED])}{more}")
    session.write({variable: arrays[key] for key, variable in variables.items()})
    session.step = details["random_step"]


def _contents(
    session: Session, named: Mapping[str, Tensor], optimizer: Optimizer | None
) -> dict[str, Tensor]:
    if not isinstance(session, Session):
        raise ArgumentTypeError(f"a checkpoint's session must be a tc.Session, not {session!r}")
    if not named:
        raise ArgumentError("the model for a checkpoint has no variables")
    state = optimizer.state(named) if optimizer else {}
    return {_MODEL + name: variable for name, variable in named.items()} | {
        _OPTIMIZER + name: variable for name, variable in state.items()
    }


def _mismatches(arrays: Mapping[str, np.ndarray], variables: Mapping[str, Tensor]) -> list[str]:
    faults = [f"it lacks {key!r}" for key in variables if key not in arrays]
    for key, array in arrays.items():
        if key not in variables:
            faults.append(f"nothing here takes its {key!r}")
        elif (array.dtype, array.shape) != variables[key].spec[:2]:
            faults.append(
                f"its {key!r} is {array.dtype}{list(array.shape)}, not {variables[key].spec}"
            )
    return faults
