import numpy as np
import pytest

from arctune import autodiff, runtime
from arctune.device.head import DeviceHead
from arctune.graph.builder import Builder
from arctune.model.export import CENTRES
from arctune.train.head import SLOT_OFFSETS, VACANT, Head


@pytest.mark.parametrize("sub_centres", [1, 3])
def test_has_the_trainers_loss_and_gradients(sub_centres):
    random = np.random.default_rng(0)
    lengths = random.uniform(0.3, 3, (5 * sub_centres, 1))
    lengths[-sub_centres:] = 0  # a vacant slot
    feeds = {
        "x": random.standard_normal((6, 8), np.float32),
        CENTRES: (lengths * random.standard_normal((len(lengths), 8))).astype(np.float32),
        "labels": np.array([0, 1, 3, 3, -100, 2]),
        "d_loss": random.random(6, np.float32),
    }
    offsets = {SLOT_OFFSETS: np.float32([0, 0, 0, 0, VACANT])}

    def results(kind):
        b = Builder()
        for name, value in feeds.items():
            b.input(name, value.dtype, value.shape)
        head = kind(5, 16.0, margin2=0.2, has_room=True)
        loss, seeds = head.add_loss(b, "x", "labels", "d_loss", np.float32)
        model = b.to_model([loss, *autodiff.gradients(b, seeds, ["x", CENTRES]).values()])
        return runtime.create_session(model, "cpu").run(None, feeds | offsets)

    for got, expected in zip(results(DeviceHead), results(Head), strict=True):
        assert abs(expected).max() > 0.1
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
