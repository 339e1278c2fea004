"""An engine and some ops that show what the front end does with them."""

import weakref

import attrs
import numpy as np

from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Kernel
from tfconv.graph.op import Effect, Op
from tfconv.graph.spec import Spec
from tfconv.ops.reference import convolve


class RecordingEngine(HostEngine):
    """Prepares each second operand by negating it, and insists on the promised buffers."""

    def __init__(self):
        self.bound = []
        self.prepared = []
        self.runs = 0

    def negate(self, operand):
        negated = -operand
        self.prepared.append(weakref.ref(negated))
        return negated

    def convolution(self, convolution):
        def run(first, negated):
            assert type(first) is np.ndarray
            assert first.flags.c_contiguous
            assert first.flags.aligned
            assert first.dtype == negated.dtype == convolution.dtype
            self.runs += 1
            return (convolve(convolution, first, -negated),)

        self.bound.append(convolution)
        return Kernel(run, "recording", {1: self.negate})


@attrs.frozen
class SignAndMagnitude(Op):
    def infer(self, operands):
        return (Spec(operands[0].dtype, operands[0].shape),) * 2

    def evaluate(self, operand):
        return np.sign(operand), np.abs(operand)


@attrs.frozen
class Call(Op):
    """Hands its operand to a function, and has no outputs."""

    function: object
    effect = Effect.STATEFUL

    def infer(self, operands):
        return ()

    def evaluate(self, operand):
        self.function(operand)
        return ()


@attrs.frozen
class Draw(Op):
    generator: np.random.Generator
    effect = Effect.RANDOM

    def infer(self, operands):
        return (Spec(np.dtype("float64"), (1,)),)

    def evaluate(self, step):
        return (self.generator.random(1),)


def ramp(*shape, dtype="float32"):
    """1, 2, 3, ... in row-major order."""
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)
