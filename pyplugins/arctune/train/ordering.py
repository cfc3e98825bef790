"""Proves that a graph's in-place updates cannot overtake the readers of the old values."""

import onnx

from arctune.runtime.executor import NEXT

# The runtime may give these ops' outputs the memory of their first input.
_VIEWS = {"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_READS_ONLY_THE_SHAPE = {"Shape", "Size"}


def unordered_readers(graph: onnx.GraphProto) -> list[tuple[str, str]]:
    """Lists (buffer, op type) for each node that reads a buffer and may run after its update."""
    ancestry: dict[str, int] = {}  # tensor -> bit set of the nodes that it waits for
    readers: dict[str, list[int]] = {}
    memory_of: dict[str, str] = {}
    for index, node in enumerate(graph.node):
        waits_for = 1 << index
        for name in node.input:
            waits_for |= ancestry.get(name, 0)
            if node.op_type not in _READS_ONLY_THE_SHAPE:
                readers.setdefault(memory_of.get(name, name), []).append(index)
        ancestry.update((name, waits_for) for name in node.output if name)
        if node.op_type in _VIEWS:
            memory_of[node.output[0]] = memory_of.get(node.input[0], node.input[0])
    buffers = [value.name.removesuffix(NEXT) for value in graph.output if value.name.endswith(NEXT)]
    return [
        (buffer, graph.node[index].op_type)
        for buffer in buffers
        for index in readers.get(buffer, [])
        if not ancestry[buffer + NEXT] >> index & 1
    ]
