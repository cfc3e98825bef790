import pytest

from arctune import ArctuneError, SetupError, library_path, tensorrt
from arctune.tensorrt.module import import_tensorrt, release
from arctune.tensorrt.registry import unregister
from support.backends import parse_model
from trt.life_cycle import Driver, compile_driver, registered_creators


@pytest.fixture(scope="session")
def trt():
    try:
        return import_tensorrt()
    except SetupError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def plugin_library():
    try:
        return library_path("tensorrt")
    except SetupError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def builder(trt):
    """Skips unless TensorRT can build here."""
    try:
        return tensorrt.build_engine(parse_model("g (float[2] x) => (float[2] y) {y = Neg(x)}"))
    except SetupError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def engines(trt, builder):
    """Skips unless TensorRT can run an engine of its own layers on this GPU."""
    try:
        tensorrt.Runner(builder).run({"x": [1.0, 2.0]})
    except ArctuneError as error:
        pytest.skip(f"{release(trt)} runs no engine here: {error}")


@pytest.fixture
def use_adapter(trt, request):
    """A function that registers one adapter in place of the other."""

    def use(name):
        if name == "cpp":
            request.getfixturevalue("plugin_library")
        unregister()
        return tensorrt.register(name)

    yield use
    unregister()


@pytest.fixture(params=["cpp", "python"])
def adapter(use_adapter, request):
    return use_adapter(request.param)


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def drive(programs, tmp_path, request):
    """Runs layers on the library alone, or builds with one adapter and loads with another."""

    def run(pair, layers, on_gpu=False):
        driver = Driver(programs, tmp_path, on_gpu)
        if pair == "library":
            return driver.run_library(layers, request.getfixturevalue("plugin_library"))
        trt, use_adapter = map(request.getfixturevalue, ("trt", "use_adapter"))
        if pair.startswith("python") and not hasattr(trt, "Builder"):
            pytest.skip("the lean runtime lacks the classes of a Python plugin's build phase")
        creators, alive = {}, []
        for name in set(pair.split(" to ")):
            use_adapter(name)
            creators[name] = registered_creators(trt)
            alive.append(trt.get_plugin_registry().all_creators)
        return driver.run_creators(layers, *(creators[name] for name in pair.split(" to ")))

    return run
