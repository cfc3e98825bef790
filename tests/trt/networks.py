"""Building an engine, and looking at its network on the way."""

from arctune import tensorrt
from arctune.ops import DOMAIN
from arctune.tensorrt.module import import_tensorrt


def plugins_of(network):
    """The name of each of our plugins in a network."""
    trt, names = import_tensorrt(), []
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.PLUGIN_V3:
            layer.__class__ = trt.IPluginV3Layer
            core = layer.plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
            assert core.plugin_namespace == DOMAIN
            names.append(core.plugin_name)
    return names


def build(model, shapes=None, **options):
    """Returns the engine, its plugins, and the shape and type of each output."""
    seen = []

    def inspect(network, config):
        outputs = map(network.get_output, range(network.num_outputs))
        seen.extend([plugins_of(network), [(tuple(y.shape), y.dtype.name) for y in outputs]])

    engine = tensorrt.build_engine(model, shapes, configure=inspect, **options)
    # The layers outlived the optimiser, since the engine holds their fields.
    assert engine.count(b"plugin_format") >= len(seen[0])
    return engine, *seen


def layouts(case):
    names = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}
    return [(shape, names.get(t.name, t.name.upper())) for shape, t in case.output_layouts()]
