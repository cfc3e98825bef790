"""Exporting a network, and checking the file against it."""

from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import parametrize

from arctune import runtime
from arctune.errors import InputError
from arctune.graph.storage import LARGEST_BYTES
from arctune.importers.pretrained.network import Inputs, Network, summary
from arctune.importers.pretrained.rewrites import prepare_for_training

TOLERANCE = 1e-3  # of a row's largest value


class _Traced(torch.nn.Module):
    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self.model, self.run, self.names = network.module, network.run, names

    def forward(self, values: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self.run(dict(zip(self.names, values, strict=True))).values())


def export(network: Network, path: Path) -> float:
    """Writes the freest form that agrees with the network, and returns its largest error."""
    if (size := 4 * sum(p.numel() for p in network.module.parameters())) > LARGEST_BYTES:
        raise InputError(f"its weights take {size / 2**30:.1f} GiB, and a backbone at most 2")
    for module in list(network.module.modules()):
        # A weight norm becomes the one weight that it makes, which LoRA can adapt.
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)
    for inputs in network.inputs:
        try:
            _trace(network, inputs, path)
            return check(network, inputs, path)
        except OSError:
            raise
        except InputError as error:
            reason = str(error)
        except Exception as error:  # the exporter's and the runtime's errors share no base class
            reason = f"PyTorch's exporter cannot make a working model of it ({summary(error)})"
    raise InputError(reason)


def _trace(network: Network, inputs: Inputs, path: Path) -> None:
    names = list(inputs.traced)
    program = torch.onnx.export(
        _Traced(network, names).eval(),
        (list(inputs.traced.values()),),
        input_names=names,
        output_names=list(network.run(inputs.traced)),
        dynamic_shapes=([inputs.axes[name] for name in names],),
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    prepare_for_training(program.model)
    program.save(path, external_data=False)


def check(network: Network, inputs: Inputs, path: Path) -> float:
    """The largest error at sizes that the trace has not seen."""
    session = runtime.create_session(path, kernels=False, threads=torch.get_num_threads())
    largest = 0.0
    for batch in inputs.checked:
        expected = {name: values.numpy() for name, values in network.run(batch).items()}
        results = session.run(list(expected), {name: x.numpy() for name, x in batch.items()})
        for (name, wanted), got in zip(expected.items(), results, strict=True):
            error = _error(got, wanted)
            if not error <= TOLERANCE:
                shapes = ", ".join(str(list(values.shape)) for values in batch.values())
                raise InputError(
                    f"with inputs of {shapes}, the converted model's {name} differs from the "
                    f"original's by {error:.2g} of its size"
                )
            largest = max(largest, error)
    return largest


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    if got.shape != wanted.shape:
        return np.inf
    axes = tuple(range(1, wanted.ndim))
    return float(np.max(abs(got - wanted).max(axes) / (abs(wanted).max(axes) + 1e-30)))
