"""Correlations that are each too narrow for a tile of the tensor cores, side by side in one.

They read the same cells, and the bundle's filter has zeros for those that are not a member's own.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tfconv.engines.correlation import Correlation, Phase
from tfconv.engines.cuda.kernels.products import LEAST_SIDE
from tfconv.engines.cuda.source import Index, Mask, Named, Value

_MOST_OUTPUTS = 64


class Bundle(NamedTuple):
    correlation: Correlation  # of the whole
    members: Sequence[Phase]  # with as many outputs each

    @property
    def width(self) -> int:
        """A member's outputs."""
        return self.members[0].correlation.outputs

    @property
    def has_zeros(self) -> bool:
        return any(each.correlation.terms < self.correlation.terms for each in self.members)

    def weight(
        self, group: Value, output: Value, taps: Sequence[Value], input: Value
    ) -> tuple[Index, Mask]:
        """The offset of a weight in the user's filter, and whether it is there."""
        whole, first = self.correlation, self.members[0].correlation
        offset = self._pick(output, [each.w_offset for each in self.members])
        is_own: Mask = True
        for number, (tap, axis) in enumerate(zip(taps, whole.axes, strict=True)):
            spans = [each.correlation.axes[number] for each in self.members]
            own_tap = tap - self._pick(output, [axis.before - span.before for span in spans])
            if any(span.taps < axis.taps for span in spans):
                is_own &= own_tap.is_within(self._pick(output, [span.taps for span in spans]))
            offset += own_tap * self._pick(output, [span.w_step for span in spans])
        if first.inputs < whole.inputs:
            is_own &= (input // first.inputs).equals(output // self.width)
            input %= first.inputs
        own_output = output % self.width if len(self.members) > 1 else output
        offset += group * whole.w_group_step + input * first.w_input_step
        return offset + own_output * first.w_output_step, is_own

    def result(self, group: Value, output: Value, positions: Sequence[Value]) -> tuple[Index, Mask]:
        """What an output adds to its position's offset in y, and whether it has that position."""
        whole, step = self.correlation, self.correlation.y_channel_step
        offsets = [each.y_offset for each in self.members]
        if offsets == [offsets[0] + n * self.width * step for n in range(len(offsets))]:
            offset = (group * whole.outputs + output) * step + offsets[0]
        else:
            offset = output % self.width * step + self._pick(output, offsets)
        exists: Mask = True
        for number, position in enumerate(positions):
            counts = [each.correlation.positions[number] for each in self.members]
            if min(counts) < max(counts):
                exists &= position < self._pick(output, counts)
        return offset, exists

    def _pick(self, output: Value, values: Sequence[int]) -> Index:
        """The value of the member that has this output."""
        picked: Index = values[0]
        for number, (earlier, value) in enumerate(itertools.pairwise(values), start=1):
            if value != earlier:
                is_earlier = output < number * self.width
                picked = is_earlier.select(picked, output.source.full([], value, Named.INDEX))
        return picked


def bundled(phases: Sequence[Phase]) -> list[Bundle]:
    if bundle := _of_phases(phases):
        return [bundle]
    return list(map(_of_groups, phases))


def _of_groups(phase: Phase) -> Bundle:
    c = phase.correlation
    most = max(min(LEAST_SIDE // c.inputs, _MOST_OUTPUTS // c.outputs), 1) if c.inputs > 1 else 1
    count = max(n for n in range(1, most + 1) if c.groups % n == 0)
    whole = c._replace(
        groups=c.groups // count,
        inputs=c.inputs * count,
        outputs=c.outputs * count,
        w_group_step=c.w_group_step * count,
    )
    y_step, w_step = c.outputs * c.y_channel_step, c.w_group_step
    return Bundle(
        whole,
        [Phase(c, phase.y_offset + n * y_step, phase.w_offset + n * w_step) for n in range(count)],
    )


def _of_phases(phases: Sequence[Phase]) -> Bundle | None:
    """Those of a strided input gradient with few channels, such as a stem's."""
    members = [phase.correlation for phase in phases]
    kinds = {
        (c.outputs, c.y_channel_step, *((a.x_step, a.y_step) for a in c.axes)) for c in members
    }
    if len(members) < 2 or len(kinds) > 1:
        return None
    first = members[0]
    if (
        first.groups > 1
        or first.outputs >= LEAST_SIDE
        or len(members) * first.outputs > _MOST_OUTPUTS
    ):
        return None
    axes = []
    for spans in zip(*(c.axes for c in members), strict=True):
        if any(span.dilation > 1 for span in spans):
            return None
        before = max(span.before for span in spans)
        axes.append(
            spans[0]._replace(
                extent=max(span.extent for span in spans),
                positions=max(span.positions for span in spans),
                taps=before + max(span.taps - span.before for span in spans),
                before=before,
            )
        )
    return Bundle(first._replace(axes=tuple(axes), outputs=len(members) * first.outputs), phases)
