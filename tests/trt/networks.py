"""Building an engine, and looking at its network on the way."""

from arctune import tensorrt
from arctune.ops import DOMAIN
from arctune.tensorrt.build import parse
from arctune.tensorrt.fields import plugin_table
from arctune.tensorrt.module import import_tensorrt


def plugins_of(network):
    """The op of each of our plugins in a network."""
    trt, names = import_tensorrt(), []
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.PLUGIN_V3:
            layer.__class__ = trt.IPluginV3Layer
            core = layer.plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
            assert core.plugin_namespace == DOMAIN
            names.append(plugin_table()[core.plugin_name].name)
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


def build_unprepared(model):
    """What trtexec and ONNX Runtime's provider do. Returns the engine and its plugins."""
    tensorrt.register()
    builder, network, _parser = parse(model)
    plugins = plugins_of(network)
    return bytes(
        builder.build_serialized_network(network, builder.create_builder_config())
    ), plugins


def layouts(case):
    names = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}
    return [(shape, names.get(t.name, t.name.upper())) for shape, t in case.output_layouts()]
