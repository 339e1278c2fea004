"""Sending launches to the device: at once, or into a list to replay."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import attrs

from tfconv.engines.cuda.device import Buffer, Device, Launch, byte_block, offsets_in_block
from tfconv.engines.cuda.kernels import moves
from tfconv.engines.cuda.work import Check, Work
from tfconv.graph.spec import Spec


@attrs.define(eq=False)
class Recording:
    """It keeps every buffer that its launches use."""

    launches: list[Launch] = attrs.field(factory=list)
    results: list[Buffer] = attrs.field(factory=list)  # all that they write, bar scratch
    # Each with a copy of its operand, as the arena moves on.
    checks: list[tuple[Check, Buffer]] = attrs.field(factory=list)
    # Steps run one after another, so all share the largest scratch so far.
    scratch: Buffer | None = None


_recording: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("cuda", default=None)


@contextlib.contextmanager
def recorded() -> Iterator[Recording]:
    """What this thread submits inside the block is listed, and not run."""
    token = _recording.set(recording := Recording())
    try:
        yield recording
    finally:
        _recording.reset(token)


def submit(device: Device, work: Work, *buffers: Buffer) -> None:
    """The buffers are the work's operands, and then its results."""
    recording, specs = _recording.get(), work.scratch_specs
    if recording:
        recording.results += buffers[len(work.operands) :]
    if specs:
        offsets, block = offsets_in_block(specs)
        scratch = _scratch(device, recording, block)
        buffers += tuple(map(scratch.at, offsets, specs))
    if recording:
        recording.launches += work.launches(buffers)
        return
    for launch in work.launches(buffers):
        device.launch(launch)
    device.wait()


def copy(device: Device, source: Buffer, target: Buffer) -> None:
    work = Work([source.spec], [target.spec])
    moves.copy(work, work.operands[0], work.results[0])
    submit(device, work, source, target)


def check(device: Device, check: Check, operand: Buffer) -> None:
    if recording := _recording.get():
        copy(device, operand, kept := device.allocate(operand.spec))
        recording.checks.append((check, kept))
    else:
        check(device.read(operand))


def _scratch(device: Device, recording: Recording | None, block: Spec) -> Buffer:
    if recording is None:
        return device.allocate(block)
    size = recording.scratch.nbytes if recording.scratch else -1
    if recording.scratch is None or size < block.nbytes:
        # Earlier ones stay in use, so it grows by leaps.
        recording.scratch = device.allocate(byte_block(max(block.nbytes, size * 3 // 2)))
    return recording.scratch
