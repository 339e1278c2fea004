"""The engines that supply a session's kernels."""

from __future__ import annotations

from tfconv.engines import provenance  # noqa: F401 (at once, as the CPU engine loads lazily)
from tfconv.engines.forking import no_fork
from tfconv.engines.numpy import NumpyEngine
from tfconv.engines.protocol import Engine
from tfconv.graph.arrays import as_integer
from tfconv.graph.errors import ArgumentError


def check_settings(kind: str, engine: str, algorithm: str) -> None:
    if algorithm not in ("auto", "direct"):
        raise ArgumentError(f"{kind}: algorithm must be 'auto' or 'direct', not {algorithm!r}")
    if engine not in ("cpu", "cuda", "numpy"):
        raise ArgumentError(
            f"{kind}: engine {engine!r} is not available; use 'cpu', 'cuda' or 'numpy'"
        )


def create_engine(name: str, threads: int | None, algorithm: str) -> Engine:
    if threads is not None and (threads := as_integer(threads, "Session: threads")) < 1:
        raise ArgumentError(f"Session: threads must be at least 1, or None for all, not {threads}")
    check_settings("Session", name, algorithm)
    if name == "numpy":
        return NumpyEngine()
    if name == "cpu":
        with no_fork:
            # Imported here to keep the code generator out of `import tfconv`.
            from tfconv.engines.cpu import CpuEngine

        return CpuEngine(threads, algorithm)
    with no_fork:
        from tfconv.engines.cuda import CudaEngine, gpu
    return CudaEngine(gpu.current(), algorithm)
