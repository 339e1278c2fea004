"""From a kernel's text to a Triton function, and from that to a GPU's machine code."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfconv.engines.cuda.source import POINTER_ALIGNMENT, Code
from tfconv.graph.extras import import_extra

_THREADS = 8


def function_of(code: Code, libdevice: object) -> Any:
    triton = import_extra("triton", "cuda")
    # Triton reads a function's source back through `inspect`, which looks here first.
    path = f"<tfconv {hashlib.sha256(repr(code).encode()).hexdigest()}>"
    linecache.cache[path] = len(code.text), None, code.text.splitlines(keepends=True), path
    names = {"__name__": __name__, "tl": triton.language, "libdevice": libdevice}
    exec(compile(code.text, path, "exec"), names)
    return triton.jit(names[code.name], do_not_specialize=["turn"])


def all_compiled(codes: Sequence[Code], capability: int) -> list[Any]:
    """On several threads: Triton's passes and its assembler run without the GIL."""
    build = functools.partial(compiled, capability=capability)
    # A pool refuses work once the main thread has ended.
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(build, codes))
    return list(map(build, codes))


def compiled(code: Code, capability: int) -> Any:
    """It needs no GPU. Triton keeps the result in its own cache on disk."""
    triton = import_extra("triton", "cuda")
    function = function_of(code, import_extra("triton.language.extra.libdevice", "cuda"))
    aligned = {
        (number,): [["tt.divisibility", POINTER_ALIGNMENT]]
        for number, kind in enumerate(code.signature)
        if kind.startswith("*")
    }
    signature = dict(zip(function.arg_names, code.signature, strict=True))
    try:
        # Subnormals count, and a * a - a * a is 0, as on the CPU.
        return triton.compile(
            triton.compiler.ASTSource(function, signature, {}, aligned),
            target=triton.backends.compiler.GPUTarget("cuda", capability, 32),
            options={
                "num_warps": code.warps,
                "num_stages": code.stages,
                "enable_reflect_ftz": False,
                "enable_fp_fusion": False,
            },
        )
    finally:
        linecache.cache.pop(function.fn.__code__.co_filename, None)
