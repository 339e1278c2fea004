"""A chain of convolutions, a band of rows at a time, with what lies between them in scratch.

A task takes one strip of one sample from top to bottom. The rows that the next band also reads are
kept, so only those at the edge of a strip are computed twice. Each band of each link is a small
convolution of its own, planned for one thread.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple

import attrs

from tfconv.engines.cpu import pool
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.convolutions import Packers
from tfconv.engines.cpu.job import Arena, Stage, Table, Team
from tfconv.engines.cpu.operations import moves
from tfconv.engines.cpu.work import Work
from tfconv.engines.views import View
from tfconv.ops.geometry import Axis, Convolution

_IN_SCRATCH = -1
_CACHE_SHARE = 0.55  # of the level-2 cache, for the rows between the links
_FEWEST_PIXELS = 48  # in a band, so that reading the filters anew costs little


class _Place(NamedTuple, Generic[N]):
    """Where one of a piece's arrays starts."""

    array: N  # the number of one of the job's, or _IN_SCRATCH
    byte: N
    sample_bytes: N = 0  # type: ignore[assignment]


class _Piece(NamedTuple, Generic[N]):
    steps: N
    step_count: N
    places: N
    place_count: N


def chain(links: Sequence[Convolution], team: Team, plan: Callable[[Convolution], Work]) -> Work:
    """`plan` gives the stages of a forward pass with a constant filter, on one thread."""
    script = _Script(links, team, functools.cache(plan))
    batch, last = links[0].geometry.batch, links[-1].geometry.axes[0].positions
    halo = max(link.geometry.axes[0].reach for link in links[1:]) - 1
    wanted = team.machine.cores // math.gcd(batch, team.machine.cores)
    count = max(min(wanted if batch < 8 * team.machine.cores else 1, last // (4 * halo + 4)), 1)
    edges = [last * strip // count for strip in range(count + 1)]
    strips = [list(script.pieces(range(*pair))) for pair in itertools.pairwise(edges)]
    table = Table.of([count, script.buffers.size], *([Table.of(*s), len(s)] for s in strips))
    stage = Stage(
        _StripTask(), table, (), batch * count, batch * script.cycles,
        script.buffers.size + script.scratch_bytes,
    )  # fmt: skip
    name = ", ".join(script.names) + f", in bands of {script.band} rows"
    preparations = {
        at: each.joined(team) for at, each in zip(script.filters, script.packers, strict=False)
    }
    return Work(name, [stage], script.filters[-1], 0, preparations)


def _rows_read(axis: Axis, outputs: range) -> range:
    """With the padding."""
    start = outputs.start * axis.stride - axis.before
    return range(start, start + (len(outputs) - 1) * axis.stride + axis.reach)


def _clipped(rows: range, axis: Axis) -> range:
    return range(max(rows.start, 0), min(rows.stop, axis.extent))


class _Script:
    """Writes the pieces of strips, and keeps count of what they need."""

    def __init__(
        self, links: Sequence[Convolution], team: Team, plan: Callable[[Convolution], Work]
    ) -> None:
        self._links, self._alone, self._plan = links, team._replace(threads=1), plan
        self._axes = [link.geometry.axes[0] for link in links]
        shapes = [links[0].geometry.input_shape, *(link.result_shape for link in links)]
        self._row_bytes = [math.prod(shape[2:]) * links[0].dtype.itemsize for shape in shapes]
        # Each link's filter is followed by its epilogue's operands. The result comes last.
        self.filters = list(
            itertools.accumulate((1 + len(link.epilogue_shapes) for link in links), initial=1)
        )
        self.band = self._choose_band(math.prod(shapes[-1][2:-1]))
        self.buffers = Arena()
        self._buffer_at = [self.buffers.take(size, 1) for size in self._buffer_bytes(self.band)]
        self.packers = [Packers() for _ in links]
        self.names: dict[str, None] = {}
        self.cycles, self.scratch_bytes = 0.0, 0
        self._linked: dict[int, tuple[Work, Table]] = {}

    def _buffer_bytes(self, band: int) -> list[int]:
        sizes: list[int] = []
        for axis, row_bytes in zip(self._axes[:0:-1], self._row_bytes[-2:0:-1], strict=True):
            band = len(_rows_read(axis, range(band)))
            sizes.insert(0, band * row_bytes)
        return sizes

    def _choose_band(self, row_pixels: int) -> int:
        one, two = (sum(self._buffer_bytes(rows)) for rows in (1, 2))
        fitting = 1 + int(_CACHE_SHARE * self._alone.machine.l2_bytes - one) // (two - one)
        rows = self._axes[-1].positions
        return -(-rows // -(-rows // max(fitting, -(-_FEWEST_PIXELS // row_pixels), 2)))

    def pieces(self, strip: range) -> Iterator[_Piece[int]]:
        held = [range(0)] * len(self._buffer_at)  # the rows in each buffer
        for start in strip[:: self.band]:
            needed = [range(start, min(start + self.band, strip.stop))]
            for axis in self._axes[:0:-1]:
                needed.insert(0, _clipped(_rows_read(axis, needed[0]), axis))
            source = _Place(0, 0, self._axes[0].extent * self._row_bytes[0]), 0
            for link, rows in enumerate(needed):
                new, row_bytes = rows, self._row_bytes[link + 1]
                if link < len(held):
                    target = _Place(_IN_SCRATCH, self._buffer_at[link]), rows.start
                    yield from self._keep(target[0], held[link], rows.start, row_bytes)
                    held[link], new = rows, range(max(rows.start, held[link].stop), rows.stop)
                else:
                    target = _Place(self.filters[-1], 0, self._axes[-1].positions * row_bytes), 0
                if new:
                    yield self._compute(link, new, source, target)
                source = target

    def _keep(
        self, buffer: _Place[int], held: range, first: int, row_bytes: int
    ) -> Iterator[_Piece[int]]:
        """Move the rows from `first` on to the front, in runs that do not overlap themselves."""
        shift = (first - held.start) * row_bytes
        size = (held.stop - first) * row_bytes
        for at in range(0, size, shift) if shift else ():
            places = [buffer._replace(byte=buffer.byte + at + offset) for offset in (shift, 0)]
            yield self._piece(_copying(min(shift, size - at)), places)

    def _compute(
        self,
        link: int,
        rows: range,
        source: tuple[_Place[int], int],
        target: tuple[_Place[int], int],
    ) -> _Piece[int]:
        """The source and the target each come with the number of the row that they start at."""
        whole, axis = self._links[link], self._axes[link]
        padded = _rows_read(axis, rows)
        read = _clipped(padded, axis)
        cut = attrs.evolve(
            axis, extent=len(read), before=read.start - padded.start, after=padded.stop - read.stop
        )
        geometry = attrs.evolve(whole.geometry, batch=1, axes=(cut, *whole.geometry.axes[1:]))
        others, shapes = [], []
        for n, shape in enumerate(whole.epilogue_shapes, 1):
            assert whole.epilogue
            is_full = shape == whole.result_shape
            row_bytes = is_full * math.prod(shape[2:]) * whole.epilogue.inputs[n].itemsize
            others.append(
                _Place(self.filters[link] + n, rows.start * row_bytes, shape[1] * row_bytes)
            )
            shapes.append(geometry.output_shape if is_full else shape)
        work = self._plan(
            attrs.evolve(
                whole, geometry=geometry, result_shape=geometry.output_shape,
                epilogue_shapes=tuple(shapes), constant_filter=True,
            )
        )  # fmt: skip
        self.names[work.name] = None
        x, y = (
            place._replace(byte=place.byte + (row - first) * self._row_bytes[link + side])
            for side, ((place, first), row) in enumerate(
                [(source, read.start), (target, rows.start)]
            )
        )
        packed = _Place(self.filters[link], self.packers[link].offset(work.preparations[1]))
        return self._piece(work, [x, packed, *others, y])

    def _piece(self, work: Work, places: Sequence[_Place[int]]) -> _Piece[int]:
        if id(work) not in self._linked:
            self._linked[id(work)] = work, self._alone.steps(work.stages)
        self.cycles += sum(stage.cycles for stage in work.stages)
        self.scratch_bytes = max(self.scratch_bytes, *(s.scratch_bytes for s in work.stages))
        return _Piece(self._linked[id(work)][1], len(work.stages), Table.of(*places), len(places))


@functools.lru_cache(maxsize=64)
def _copying(size: int) -> Work:
    return Work("", [moves.move([size], 1, View(0, 0, [1]), View(1, 0, [1]))], 1)


@attrs.frozen(cache_hash=True)
class _StripTask(Routine):
    run_tasks: pool.RunTasks = attrs.Factory(pool.RunTasks)

    hot = False

    def emit(
        self, k: Function, table: Pointer, task: Int, scratch: Pointer,
        _: Pointer, __: Pointer, ___: Pointer, arrays: Pointer,
    ) -> None:  # fmt: skip
        sample, strip = divmod(task, table[0])
        own = scratch.address() + table[1]
        buffers = pool.buffer_table(k, k.int(0))
        with k.loop(table[2 * strip + 3]) as position:
            piece = k.read(_Piece, table[2 * strip + 2].pointer(), position)
            with k.loop(piece.place_count) as number:
                place = k.read(_Place, piece.places.pointer(), number)
                start = (place.array < 0).select(scratch.address(), arrays[place.array.max(0)])
                buffers[pool.FIRST_ARRAY + number] = (
                    start + place.byte + sample * place.sample_bytes
                )
            with k.loop(piece.step_count) as index:
                step = piece.steps.pointer() + index * len(pool.Step._fields)
                batch = k.table([step.address(), buffers.address(), own, 0, 1, 0])
                k.call(self.run_tasks, batch, 0, 0, k.read(pool.Step, step).tasks, pool.NO_SECTION)
