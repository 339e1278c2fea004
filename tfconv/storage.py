"""The safetensors files of checkpoints and layers."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tfconv.files import PathLike, as_path, replacing
from tfconv.graph.errors import DTypeError, Error

# Besides its own error, safetensors passes on NumPy's for a dtype or a shape that NumPy lacks.
# The last two also come from JSON.
_UNREADABLE = (safetensors.SafetensorError, AttributeError, TypeError, ValueError, RecursionError)


class InvalidFileError(Error, ValueError):
    """A file is damaged, is of another kind, or does not fit what it is loaded into."""


class Format(NamedTuple):
    """Named arrays with details in JSON, under a checksum, which safetensors itself lacks."""

    name: str
    version: int
    # What the details must have.
    keys: tuple[str, ...]

    def write(self, path: PathLike, arrays: Mapping[str, np.ndarray], details: Any) -> None:
        text = json.dumps(details)
        metadata = {"format": self.name, "version": str(self.version), "details": text}
        metadata["crc32"] = _checksum(arrays, text)
        try:
            contents = safetensors.numpy.save(dict(arrays), metadata)
        except safetensors.SafetensorError as error:
            raise DTypeError(f"a {self.name} cannot hold these arrays: {error}") from None
        with replacing(as_path(path, f"a {self.name}'s path")) as file:
            file.write(contents)

    def read(self, path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        path = as_path(path, f"a {self.name}'s path")
        path.open("rb").close()  # for the system's own error, which names the path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                self._check_kind(path, metadata)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            text = metadata.get("details", "")
            if metadata.get("crc32") != _checksum(arrays, text):
                raise InvalidFileError(
                    f"{path} is damaged: its contents do not match their checksum"
                )
            details = json.loads(text)
        except InvalidFileError:
            raise
        except _UNREADABLE as error:
            raise InvalidFileError(
                f"{path} is damaged, or is no safetensors file: {error}"
            ) from None
        if not isinstance(details, dict) or not details.keys() >= set(self.keys):
            raise InvalidFileError(f"{path} is damaged: its details must have {list(self.keys)}")
        return arrays, details

    def _check_kind(self, path: PathLike, metadata: Mapping[str, str]) -> None:
        if (found := metadata.get("format")) != self.name:
            raise InvalidFileError(f"{path} is not a {self.name}: its format is {found!r}")
        if (version := metadata.get("version")) != str(self.version):
            raise InvalidFileError(
                f"{path} is a {self.name} of version {version}, but this tfconv reads version "
                f"{self.version}; upgrade tfconv"
            )


def _checksum(arrays: Mapping[str, np.ndarray], text: str) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"
