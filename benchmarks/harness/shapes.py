"""The headline shapes, and a sweep that leaves no room for a cliff between them."""

from harness.workloads import WEIGHT_LISTS, Shape

_ROWS = {
    "cuda": [(262144, 128), (32768, 1000), (4096, 32768), (512, 93431), (128, 1000000)],
    "cpu": [(32768, 128), (4096, 1000), (128, 93431)],
}
_SWEEP_ELEMENTS = {"cuda": 2**26, "cpu": 2**23}
_SWEEP_WIDTHS = [
    *(8, 10, 32, 77, 128, 257, 512, 1001, 2048, 3001, 8192, 20011, 50257),
    *(131072, 262144, 500009, 1000000, 2000003, 4194304),
]
_INNER_AXES = [(3, 65536), (21, 4096), (64, 3), (150, 1025), (1000, 64), (4096, 4096), (50000, 8)]


def headline(op: str, device: str) -> list[Shape | str]:
    shrink = 1 if device == "cuda" else 8
    if op.startswith("Shuffle"):
        return [(2**20 // shrink, 128), (2**24 // shrink, 4)]
    if op == "Adagrad":
        return [(2**26 // shrink,)]
    if op == "AdamW":
        return [(2**26 // shrink,), *WEIGHT_LISTS]
    if op == "SparseAdagrad":
        return [(1000000 // shrink, 512)]
    return list(_ROWS[device])


def sweep(op: str, device: str) -> list[Shape | str]:
    size = _SWEEP_ELEMENTS[device]
    if op in ("Adagrad", "AdamW"):
        return [(size + 1,)]
    if op == "SparseAdagrad":
        return [(4 * size // width, width) for width in (8, 77, 384, 4096)]
    shapes: list[Shape | str] = [(max(2, size // width), width) for width in _SWEEP_WIDTHS]
    if op.startswith("Softmax"):
        shapes += [(max(1, size // (width * inner)), width, inner) for width, inner in _INNER_AXES]
    return shapes
