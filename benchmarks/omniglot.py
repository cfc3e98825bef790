"""The recipe in models/image_identities.py beside the same recipe in PyTorch, over several seeds.

Both start from the same weights and see the same pixels. The order of the batches differs.
"""

import argparse
import math
import runpy
import tempfile
from pathlib import Path

import numpy as np
import torch
from onnx import numpy_helper
from torch.nn import functional

from arctune.data import Dataset, make_preprocessor, open_dataset
from arctune.report import Verification, verification

RECIPE = runpy.run_path(str(Path(__file__).parents[1] / "models" / "image_identities.py"))
FALSE_ACCEPTS = 0.01


def in_pytorch(train: Dataset, test: Dataset, device: str, seed: int) -> Verification | None:
    settings, model = RECIPE["SETTINGS"], RECIPE["small_cnn"](seed)
    preprocessor = make_preprocessor(model, train, options=RECIPE["PIXELS"])
    images, test_images = (
        torch.tensor(preprocessor.feeds(data, slice(None))["image"], device=device)
        for data in (train, test)
    )
    labels = torch.tensor(np.unique(train.labels, return_inverse=True)[1], device=device)
    weights = {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor), device=device, requires_grad=True)
        for tensor in model.graph.initializer
    }

    def backbone(x: torch.Tensor) -> torch.Tensor:
        for block in range(len(RECIPE["CHANNELS"])):
            kernel, bias = weights[f"block{block}.weight"], weights[f"block{block}.bias"]
            x = functional.max_pool2d(functional.conv2d(x, kernel, bias, padding=1).relu(), 2)
        return x.flatten(1)

    with torch.no_grad():
        start = torch.cat([backbone(part) for part in images.split(256)])
        mean, spread = start.mean(0), start.std(0, correction=0)
        gain = 1 / spread.clamp(min=spread[spread > 0].median())
        units = functional.normalize((start - mean) * gain)
        centres = functional.normalize(functional.one_hot(labels).T.float() @ units)
    centres.requires_grad_()
    projection = torch.eye(len(mean), device=device, requires_grad=True)

    def embed(x: torch.Tensor) -> torch.Tensor:
        return functional.normalize(((backbone(x) - mean) * gain) @ projection)

    groups = [
        {"params": weights.values(), "lr": settings["backbone_rate"]},
        {"params": [projection], "lr": settings["projection_rate"]},
        {"params": [centres], "lr": settings["learning_rate"]},
    ]
    optimiser = torch.optim.Adagrad(groups, eps=1e-6)
    steps = settings["epochs"] * math.ceil(len(labels) / settings["batch_size"])
    warm = math.ceil(0.05 * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda n: (
            (n + 1) / warm if n < warm else math.cos(math.pi / 2 * (n - warm) / (steps - warm)) ** 2
        ),
    )
    torch.manual_seed(seed)
    for _ in range(settings["epochs"]):
        for rows in torch.randperm(len(labels)).to(device).split(settings["batch_size"]):
            cosines, own = embed(images[rows]) @ functional.normalize(centres).T, labels[rows, None]
            angles = cosines.gather(1, own).clamp(-1 + 1e-6, 1 - 1e-6).acos()
            logits = (
                cosines.scatter(1, own, (angles + settings["margin"]).cos()) * settings["scale"]
            )
            loss = functional.cross_entropy(logits, own[:, 0], reduction="sum")
            optimiser.zero_grad()
            (loss / settings["batch_size"]).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        embeddings = torch.cat([embed(part) for part in test_images.split(256)])
    return verification(embeddings.cpu().numpy(), test.labels)


def figures(result: Verification) -> tuple[float, float]:
    accepts = {point.false_accept_rate: point.true_accept_rate for point in result.operating_points}
    return 100 * result.equal_error_rate, 100 * accepts[FALSE_ACCEPTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Omniglot, as alphabet/character/drawing")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    train, test = RECIPE["split_groups"](open_dataset(args.folder))
    print(f"{len(train)} training and {len(test)} test images; EER and true accepts at 1%, in %")
    results: dict[str, list[tuple[float, float]]] = {"untrained": [], "arctune": [], "PyTorch": []}
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            ours = RECIPE["run"](train, test, Path(folder) / "model.onnx", args.device, seed)
        found = (
            ours.verification_before,
            ours.verification,
            in_pytorch(train, test, args.device, seed),
        )
        for (name, values), result in zip(results.items(), found, strict=True):
            values.append(figures(result))
            print(f"seed {seed} {name:10}{values[-1][0]:7.2f}{values[-1][1]:7.2f}", flush=True)
    for name, values in results.items():
        means, deviations = np.mean(values, 0), np.std(values, 0, ddof=min(1, args.seeds - 1))
        cells = (f"{m:7.2f} (sd {d:.2f})" for m, d in zip(means, deviations, strict=True))
        print(f"mean   {name:10}{''.join(cells)}")


if __name__ == "__main__":
    main()
