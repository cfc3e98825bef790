"""One ONNX graph for a whole training step: forward, backward and update.

The device holds a window of batches, and the graph moves a cursor over it, so a step takes nothing
from the host. Every batch has the same size: a short one is filled up with rows of weight 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from arctune import autodiff
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.precision import with_half_products
from arctune.graph.shape_inference import sizes_of
from arctune.model.export import CENTRES
from arctune.train import update
from arctune.train.distributed.exchange import Exchange, ShardedExchange
from arctune.train.executor import open_executor
from arctune.train.fused_head import FusedHead
from arctune.train.head import Head
from arctune.train.ordering import unordered_readers

LABELS = "arctune.labels"
ROW_WEIGHTS = "arctune.row_weights"  # each row's share of the update
CONTROLS = "arctune.controls"  # the schedule's factor; whether an update starts; whether it ends
SEED = "arctune.seed"  # of the classes that a step samples
LOSS_SCALE = "arctune.loss_scale"
_CURSOR = "arctune.cursor"
_LOSSES = "arctune.losses"
_WINDOW = ".window"
_WINDOW_BYTES = 2**24
_MOST_SLOTS = 128
_FUSED_ELEMENTS = 2**24  # of the logits or the centres


@dataclass(frozen=True)
class StepOptions:
    batch_size: int
    accumulate: bool = False
    clip: float | None = None
    half: bool = False
    device: str = "cpu"
    sample_rate: float = 1.0
    fuse: bool | None = None  # the fused head, where it applies; None: where it pays


@dataclass(frozen=True)
class Step:
    """A step graph, the starting value of each of its buffers, and those that a run must save."""

    model: onnx.ModelProto
    buffers: dict[str, np.ndarray]
    saved: list[str]
    slots: int
    is_static: bool


def build_step(
    network: onnx.ModelProto,
    head: Head,
    centres: np.ndarray,
    rates: Mapping[str, float],
    options: StepOptions,
) -> Step:
    """`network` maps a batch to embeddings. `rates` names what trains: its weights and CENTRES."""
    b = Builder()
    state = update.State(b)
    batch = _batch_types(network, head, options)
    is_static = all(isinstance(size, int) for _, shape in batch.values() for size in shape)
    slots = _count_slots(batch) if is_static else 1

    network = autodiff.fold_batch_normalization(network)
    network = with_half_products(network) if options.half else network
    for node in network.graph.node:
        for name in node.output:
            b.name(name)
    for value in (*network.graph.input, *network.graph.initializer):
        b.name(value.name)
    slot = _add_window(state, batch, slots)
    (embedding,) = b.include(network)
    for name in rates:
        if name != CENTRES:
            state.values[name] = np.array(b.promote(name))
    state.new(CENTRES, centres)
    loss = _add_training(state, embedding, head, rates, options)

    record = state.new(_LOSSES, np.zeros(slots, np.float32))
    here = b.op("Equal", np.arange(slots, dtype=np.int32), slot)
    b.op("Where", here, loss, record, out=state.next(record))

    model = b.to_model(state.updated, "step")
    assert not (unordered := unordered_readers(model.graph)), unordered
    saved = [*rates, *(name + update.MOMENT for name in rates), *{LOSS_SCALE} & set(state.values)]
    return Step(model, state.values, saved, slots, is_static)


def _add_training(
    state: update.State,
    embedding: str,
    head: Head,
    rates: Mapping[str, float],
    options: StepOptions,
) -> str:
    """Adds the loss, the gradients and the updates. Returns the loss, or NaN for a skipped step."""
    b = state.b
    schedule, starts, ends = b.multi("Split", [CONTROLS], 3, num_outputs=3)
    fuse = _fuses(head, state.values[CENTRES].shape, options)
    weights = [name for name in rates if name != CENTRES or not fuse]

    exchange = Exchange(b, embedding)
    if head.shard.ranks > 1:
        exchange = ShardedExchange(b, embedding, head.shard, options.batch_size)
    embedding = exchange.embeddings

    loss_scale, d_loss = None, ROW_WEIGHTS
    if options.half and weights:
        loss_scale = state.new(LOSS_SCALE, np.full(1, update.FIRST_LOSS_SCALE, np.float32))
        d_loss = b.op("Mul", ROW_WEIGHTS, loss_scale)
    fused, squares = None, []
    if fuse:
        rows, labels = None, LABELS
        if options.sample_rate < 1:
            rows, labels = exchange.sample(LABELS, SEED, head.classes, options.sample_rate)
        batch = (embedding, labels, d_loss)
        fused = FusedHead(b, head, batch, rows, options.half, with_norm=bool(options.clip))
        losses, seeds, squares = fused.losses, fused.seeds, list(fused.squares)
    else:
        dtype = np.float16 if options.half else np.float32
        losses, seeds = head.add_loss(b, embedding, LABELS, d_loss, dtype)
    loss = b.op("ReduceSum", b.op("Mul", losses, ROW_WEIGHTS))
    sparse = not options.accumulate
    gradients = exchange.gradients(seeds, weights, sparse, options.device)

    last = None
    if options.accumulate:
        gradients = update.accumulate(state, gradients, b.op("Greater", starts, 0.0))
        last = b.op("Greater", ends, 0.0)
    gradients, squares = exchange.total(gradients, squares)
    finite, scale = update.gradient_scale(b, squares, loss, loss_scale, options.clip)
    if last:
        scale = b.op("Where", last, scale, 0.0)
    if loss_scale:
        update.adapt_loss_scale(state, loss_scale, finite, last)
    scheduled = {rate: b.op("Mul", schedule, rate) for rate in sorted(set(rates.values()))}
    for name, gradient in gradients.items():
        update.adagrad(state, name, gradient, scheduled[rates[name]], scale)
    if fused:
        fused.update(state, scheduled[rates[CENTRES]], scale)
    return b.op("Where", finite, loss, np.nan)


class StepRunner:
    """Feeds windows of batches to a step graph on a device."""

    def __init__(self, step: Step, device: str, capture: bool = True) -> None:
        """Takes over the step's buffers."""
        self.slots, self.saved = step.slots, step.saved
        self.layouts = {n: (step.buffers[n].dtype, step.buffers[n].shape) for n in step.saved}
        self._windows = {
            name.removesuffix(_WINDOW): np.zeros_like(value)
            for name, value in step.buffers.items()
            if name.endswith(_WINDOW)
        }
        loss_scale = np.array(step.buffers.get(LOSS_SCALE, ()))
        capture = capture and step.is_static and device != "cpu"
        self.executor = open_executor(step.model, step.buffers, device, capture)
        step.buffers.clear()
        if capture:
            # Capturing executes the graph more than once. Rows of weight 0 change no weight.
            self.executor.run()
            if loss_scale.size:
                self.executor.write(LOSS_SCALE, loss_scale)

    def load(self, window: Mapping[str, np.ndarray]) -> None:
        """Takes the next batches: each value is [batches, ...], for at most `slots` batches."""
        for name, value in window.items():
            if name in self._windows:
                self._windows[name][: len(value)] = value
                self.executor.write(name + _WINDOW, self._windows[name])
            else:
                self.executor.write(name, value[0])
        self.executor.write(_CURSOR, np.full(1, self.slots - 1, np.int32))

    def run(self) -> None:
        """Trains on the next batch of the window."""
        self.executor.run()

    def losses(self) -> np.ndarray:
        """The weighted loss of each batch of the window; NaN where it was not finite."""
        return self.executor.read(_LOSSES)


def _fuses(head: Head, centres_shape: tuple[int, ...], options: StepOptions) -> bool:
    centres, width = centres_shape
    applies = centres == head.classes and not (head.soft_labels or options.accumulate)
    if options.sample_rate < 1:
        if not applies:
            raise InputError("sample_rate needs hard labels, one centre a class, and accumulate=1.")
        return True
    # The fused ops compute the logits twice, which only tensor cores make cheap.
    on_tensor_cores = options.half and options.device != "cpu"
    if head.shard.ranks > 1:
        centres = head.shard.all_classes // head.shard.ranks  # so that all ranks choose alike
    large = centres * max(width, options.batch_size) >= _FUSED_ELEMENTS
    return applies and (on_tensor_cores or large if options.fuse is None else options.fuse)


def _batch_types(
    network: onnx.ModelProto, head: Head, options: StepOptions
) -> dict[str, tuple[type, list]]:
    """The type and shape of all that a step takes from its window."""
    rows, batch = options.batch_size, dict[str, tuple[type, list]]()
    own_rows = len(head.shard.batch_places(rows))
    for value in network.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        batch[value.name] = (dtype.type, [own_rows, *(sizes_of(value.type) or [])[1:]])
    batch[LABELS] = (np.float32, [rows, head.classes]) if head.soft_labels else (np.int64, [rows])
    batch[ROW_WEIGHTS] = (np.float32, [rows])
    batch[CONTROLS] = (np.float32, [3])
    if options.sample_rate < 1:
        batch[SEED] = (np.int64, [1])
    return batch


def _count_slots(batch: Mapping[str, tuple[type, list]]) -> int:
    size = sum(np.dtype(dtype).itemsize * int(np.prod(shape)) for dtype, shape in batch.values())
    return min(max(_WINDOW_BYTES // size, 1), _MOST_SLOTS)


def _add_window(state: update.State, batch: Mapping[str, tuple[type, list]], slots: int) -> str:
    """Defines each value of `batch` as the next slot of its window. Returns that slot's number."""
    b, numbers = state.b, np.arange(slots, dtype=np.int32)
    cursor = state.new(_CURSOR, np.zeros(1, np.int32))
    # Lookups always copy, so only the first of them reads the cursor's own memory.
    slot = b.op("Gather", np.roll(numbers, -1), cursor)
    b.op("Gather", numbers, slot, out=state.next(cursor))
    for name, (dtype, shape) in batch.items():
        if not all(isinstance(size, int) for size in shape):
            b.input(name, dtype, shape)
            continue
        window = state.new(name + _WINDOW, np.zeros([slots, *shape], dtype))
        b.op("Squeeze", b.op("Gather", window, slot) if slots > 1 else window, [0], out=name)
    return slot
