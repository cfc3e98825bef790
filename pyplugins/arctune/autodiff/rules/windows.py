"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass

from arctune.autodiff.registry import Call
from arctune.autodiff.rules.common import static
from arctune.graph.builder import Builder
from arctune.graph.symbolic import Shape


@dataclass(frozen=True)
class Window:
    """Tap `t` of output `o` reads input `o * stride + t * dilation - before`, on each axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.kernel)))

    def offsets(self, axis: int) -> list[int]:
        """The input that each tap reads for output 0."""
        return [tap * self.dilations[axis] - self.before[axis] for tap in range(self.kernel[axis])]


def window_of(b: Builder, call: Call, kernel: Sequence[int]) -> Window:
    rank = len(kernel)
    strides, dilations = call.attr("strides") or [1] * rank, call.attr("dilations") or [1] * rank
    pads = call.attr("pads") or [0] * 2 * rank
    window = Window(list(kernel), strides, dilations, pads[:rank], pads[rank:])
    mode = call.attr("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window
    sizes = [1] * rank if max(strides) == 1 else static(b.shape(call.x)[2:], f"{mode} on an input")
    totals = [
        max(0, (size - 1) // stride * stride + span - size)
        for size, stride, span in zip(sizes, strides, window.spans, strict=True)
    ]
    less, more = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
    return Window(list(kernel), strides, dilations, before, after)


def spread(b: Builder, dy: str, weight: str, window: Window, groups: int, shape: Shape) -> str:
    """Spreads each output's gradient over its window, onto an input of the given shape."""
    # Padding is kept symmetric, which is all that cuDNN takes; a Slice removes what is left over.
    pads = [min(pair) for pair in zip(window.before, window.after, strict=True)]
    starts = [before - pad for before, pad in zip(window.before, pads, strict=True)]
    extra = []
    for axis, (size, outputs) in enumerate(zip(shape[2:], b.shape(dy)[2:], strict=True)):
        stride = window.strides[axis]
        if isinstance(size, int) and isinstance(outputs, int):
            reached = (outputs - 1) * stride + window.spans[axis] - 2 * pads[axis]
            extra.append(max(0, starts[axis] + size - reached))
        else:
            extra.append(stride - 1)
    dx = b.op(
        "ConvTranspose",
        dy,
        weight,
        group=groups,
        strides=window.strides,
        dilations=window.dilations,
        pads=pads * 2,
        output_padding=extra,
    )
    if b.shape(dx)[2:] == shape[2:] or (max(window.strides) == 1 and window.before == window.after):
        return dx
    return b.op("Slice", dx, starts, b.op("Add", b.sizes(shape[2:]), starts), window.axes)
