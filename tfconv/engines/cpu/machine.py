"""The record of a CPU: the only place where instruction sets differ."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import attrs
import llvmlite.binding as llvm
import numpy as np

CACHE_LINE = 64


@attrs.frozen(cache_hash=True)
class Machine:
    triple: str
    cpu: str
    features: str = attrs.field(repr=False)
    vector_bytes: int
    registers: int
    # Without the instruction, LLVM would call a runtime library that a JIT does not have.
    converts_half: bool
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_share_bytes: int = 12 << 20  # what one program can count on keeping there
    # All the cores, not those that this process may use: results may depend on this number.
    cores: int = 1

    @classmethod
    def for_target(cls, triple: str, cpu: str, features: str) -> Machine:
        """The record for an LLVM target, such as ("x86_64-linux-gnu", "haswell", "+avx,+fma")."""
        enabled = features.split(",")
        if triple.startswith(("aarch64", "arm64")):
            return cls(triple, cpu, features, 16, 32, converts_half=True)
        if "+avx512f" in enabled:
            return cls(triple, cpu, features, 64, 32, converts_half=True)
        size = _register_bytes(features)
        return cls(triple, cpu, features, size, 16, converts_half="+f16c" in enabled)

    @property
    def register_bytes(self) -> int:
        """What the processor has. `vector_bytes` is what plans use, and may be set otherwise."""
        return _register_bytes(self.features) if self.is_x86 else 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def nominal_threads(self) -> int:
        """The team to plan for where the plan decides a result's bits, whatever the real one is."""
        return 1 << min(self.cores, 8).bit_length() - 1

    def lanes(self, dtype: np.dtype, needed: int | None = None) -> int:
        """Elements per vector: a full register, or the narrowest one that holds `needed`."""
        size = self.vector_bytes
        while needed is not None and size > 16 and size // 2 >= needed * dtype.itemsize:
            size //= 2
        return size // dtype.itemsize


@functools.lru_cache(maxsize=8)
def _register_bytes(x86_features: str) -> int:
    enabled = x86_features.split(",")
    return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16


@functools.cache
def host() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # where LLVM cannot ask, the processor's name implies them
        features = ""
    machine = Machine.for_target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    return attrs.evolve(
        machine,
        l1_bytes=_cache_bytes(0) or machine.l1_bytes,
        # Beyond 2 MiB, a level-2 cache is shared by a cluster of cores.
        l2_bytes=min(_cache_bytes(2) or machine.l2_bytes, 2 << 20),
        cores=os.cpu_count() or 1,
    )


def _cache_bytes(index: int) -> int | None:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None
