"""An engine that uses the arena, and a view of the steps that a run takes."""

import attrs
import numpy as np

import tfconv as tc
from tfconv.engines.numpy import NumpyEngine
from tfconv.lowering.bound import View
from tfconv.runtime.explain import title


class WritingEngine(NumpyEngine):
    """Offers `write` for every kernel, and insists on what is promised to it."""

    def convolution(self, convolution):
        kernel = super().convolution(convolution)

        def run(first, second, *others):
            assert tuple(other.shape for other in others) == convolution.epilogue_shapes
            return kernel.run(first, second, *others)

        return _writing(attrs.evolve(kernel, run=run), 2 + len(convolution.epilogue_shapes))

    def operation(self, op, operands):
        return _writing(super().operation(op, operands), len(operands))


def _writing(kernel, count):
    def write(*buffers):
        operands, targets = buffers[:count], buffers[count:]
        for target, result in zip(targets, kernel.run(*operands), strict=True):
            assert (target.shape, target.dtype) == (result.shape, result.dtype)
            assert target.size == 0 or target.ctypes.data % 64 == 0
            assert not any(np.may_share_memory(target, operand) for operand in operands)
            target[...] = result

    return attrs.evolve(kernel, write=write)


def writing_session():
    session = tc.Session("numpy")
    session._runtime = session._runtime._replace(engine=WritingEngine())
    return session


def steps(fetches, feeds=None):
    """The titles of the steps that do any work in a run."""
    interpreter, _ = tc.Session("numpy")._interpreter(fetches, feeds)
    return [title(step) for step in interpreter.binding.steps if type(step.op) is not View]
