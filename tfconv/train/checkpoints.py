"""Checkpoints: all that a session needs to go on training as if it had never stopped."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfconv.files import PathLike
from tfconv.graph.errors import ArgumentError, ArgumentTypeError
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Tensor
from tfconv.nn.layer import weights_dtype
from tfconv.session import Session
from tfconv.storage import Format, InvalidFileError
from tfconv.train.naming import Variables, named_variables
from tfconv.train.optimizers import Optimizer, is_trainable

FORMAT = Format("tfconv checkpoint", 1, ("random_step", "optimizer"))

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
    named, slotted = named_variables(model), []
    specs = {key: each.spec for key, each in _contents(session, named, optimizer).items()}
    if optimizer is None:
        arrays = {key: array for key, array in arrays.items() if key.startswith(_MODEL)}
    elif details["optimizer"] != type(optimizer).__name__:
        raise InvalidFileError(
            f"{path} holds the state of {details['optimizer'] or 'no optimizer'}, not of "
            f"{type(optimizer).__name__}; leave the optimizer out to load the model alone"
        )
    else:
        # Slots are made by the first `minimize`, which may be yet to come. A file that is refused
        # must not make them.
        owners = {key.rpartition("/")[0] for key in arrays}
        for name, variable in named.items():
            if _OPTIMIZER + name in owners and is_trainable(variable):
                slotted.append(variable)
                spec = Spec(weights_dtype(variable), variable.spec.shape)
                specs |= {f"{_OPTIMIZER}{name}/{slot}": spec for slot in optimizer.slot_names}
    if faults := _mismatches(arrays, specs):
        more = f"; and {len(faults) - _MOST_LISTED} more" if len(faults) > _MOST_LISTED else ""
        raise InvalidFileError(f"{path} does not fit: {'; '.join(faults[:_MOST_LISTED])}{more}")
    earlier_step = session.step
    try:
        session.step = details["random_step"]
    except (ArgumentError, ArgumentTypeError) as error:
        raise InvalidFileError(f"{path} is damaged: its random_step is refused ({error})") from None
    try:
        if optimizer:
            for variable in slotted:
                optimizer.slots(variable)
        variables = _contents(session, named, optimizer)
        session.write({variable: arrays[key] for key, variable in variables.items()})
    except Exception:
        session.step = earlier_step
        raise


def _contents(
    session: Session, named: Mapping[str, Tensor], optimizer: Optimizer | None
) -> dict[str, Tensor]:
    if not isinstance(session, Session):
        raise ArgumentTypeError(f"a checkpoint's session must be a tc.Session, not {session!r}")
    if not isinstance(optimizer, Optimizer | None):
        raise ArgumentTypeError(f"a checkpoint's optimizer must be an Optimizer, not {optimizer!r}")
    if not named:
        raise ArgumentError("the model for a checkpoint has no variables")
    state = optimizer.state(named) if optimizer else {}
    return {_MODEL + name: variable for name, variable in named.items()} | {
        _OPTIMIZER + name: variable for name, variable in state.items()
    }


def _mismatches(arrays: Mapping[str, np.ndarray], specs: Mapping[str, Spec]) -> list[str]:
    faults = [f"it lacks {key!r}" for key in specs if key not in arrays]
    for key, array in arrays.items():
        if key not in specs:
            faults.append(f"nothing here takes its {key!r}")
        elif (array.dtype, array.shape) != specs[key][:2]:
            faults.append(f"its {key!r} is {array.dtype}{list(array.shape)}, not {specs[key]}")
    return faults
