"""The data of a constant, or one value of a variable."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from tfconv.graph.cache import BoundedCache

_SAMPLES = 32
_PREPARED_FORMS = 8

_versions = itertools.count()


class Snapshot:
    """An array that never changes. Snapshots are equal when their bits are."""

    __slots__ = ("__weakref__", "_digest", "array", "prepared", "version")

    def __init__(self, array: np.ndarray) -> None:
        """Takes over a C-ordered array that nothing else refers to."""
        array.setflags(write=False)
        self.array = array
        # Unique in the process, so it can key a cache without keeping the array alive.
        self.version = next(_versions)
        # What kernels have made of the array, such as a packed filter. It dies with the snapshot.
        self.prepared: BoundedCache[Hashable, Any] = BoundedCache(_PREPARED_FORMS)
        self._digest: bytes | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def fingerprint(self) -> Hashable:
        """Tells most unequal snapshots apart, at a cost that is independent of their size."""
        array = self.array
        return array.dtype, array.shape, array.ravel()[:: array.size // _SAMPLES + 1].tobytes()

    def digest(self) -> bytes:
        """Tells all snapshots of one shape and dtype apart. It reads the array, once."""
        if self._digest is None:
            self._digest = hashlib.sha256(self.array.ravel().view(np.uint8).data).digest()
        return self._digest

    def __hash__(self) -> int:
        return hash(self.fingerprint())

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Snapshot)
            and self.fingerprint() == other.fingerprint()
            and self.digest() == other.digest()
        )

    def __repr__(self) -> str:
        return f"<{self.array.dtype}{list(self.array.shape)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.array,)


def _restore(array: np.ndarray) -> Snapshot:
    # An unpickled array may be a view of the caller's buffer, at any alignment.
    return Snapshot(array if array.flags.owndata else array.copy())
