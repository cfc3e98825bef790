"""What a user could write instead: heads on frozen embeddings, and a short PyTorch loop."""

import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from torch.nn import functional

from accuracy_suite import backbones
from accuracy_suite.encoders import Images, Texts, embed_all
from accuracy_suite.runs import Run
from accuracy_suite.tasks import TASKS, Row

Head = Callable[[np.ndarray], np.ndarray]  # embeddings -> class numbers

# method -> how many times each class's name joins the training texts
NAME_COPIES = {"means-names": 1, "whitened": 2, "adamw": 1}
# backbone -> AdamW's rates for it and for the centres
RATES = {"minilm": (1e-4, 1e-3), "resnet18": (5e-4, 2e-3), "dinov2": (1e-5, 2e-3)}
SCALE, MARGIN = 20, 0.2  # CosFace


def with_peer(run: Run, train: list[Row], inputs: list[str]) -> tuple[list[str], dict[str, Any]]:
    task, checkpoint = TASKS[run.task], Path(run.backbone)

    def encode(values: list[str]) -> Texts | Images:
        if task.is_text:
            return Texts(values, checkpoint, run.device)
        return Images(values, task.side or 224, run.device)

    torch.manual_seed(run.draw)
    if run.device != "cpu":
        torch.set_float32_matmul_precision("high")  # TF32, as in ONNX Runtime
    model = backbones.load(checkpoint).to(run.device)
    started = time.perf_counter()
    classes = sorted({name for _, name in train})
    if task.is_text:
        names = [(name.replace("_", " "), name) for name in classes]
        train = train + names * NAME_COPIES.get(run.method, 0)
    examples = encode([row[0] for row in train])
    labels = np.searchsorted(classes, [row[1] for row in train])
    if run.method in HEADS:
        head = HEADS[run.method](embed_all(model, examples), labels)
    else:
        head = adamw(run, model, examples, labels)
    seconds = time.perf_counter() - started
    answers = head(embed_all(model, encode(inputs)))
    torch.cuda.empty_cache()  # for the runs that follow, in other processes
    return [classes[number] for number in answers], {"seconds": round(seconds, 1)}


def class_means(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.stack([embeddings[labels == label].mean(0) for label in range(labels.max() + 1)])


def nearest(centres: np.ndarray) -> Head:
    return lambda embeddings: (embeddings @ normalize(centres).T).argmax(1)


def means(embeddings: np.ndarray, labels: np.ndarray) -> Head:
    return nearest(class_means(embeddings, labels))


def whitened(embeddings: np.ndarray, labels: np.ndarray) -> Head:
    """Class means, whitened by the within-class covariance shrunk halfway to the identity."""
    centres = class_means(embeddings, labels)
    residuals = embeddings - centres[labels]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    whitening = axes / np.sqrt(variances / variances.mean() + 1)
    head = nearest(centres @ whitening)
    return lambda embeddings: head(embeddings @ whitening)


def logistic(embeddings: np.ndarray, labels: np.ndarray) -> Head:
    regression = LogisticRegression(C=30, class_weight="balanced", max_iter=1000)
    return regression.fit(embeddings, labels).predict


HEADS = {"means": means, "means-names": means, "whitened": whitened, "logistic": logistic}


def adamw(run: Run, model: torch.nn.Module, examples: Texts | Images, labels: np.ndarray) -> Head:
    """Trains all of `model`, and centres that start from the class means."""
    start = normalize(class_means(embed_all(model, examples), labels))
    centres = torch.tensor(start, device=run.device, requires_grad=True)
    targets = torch.tensor(labels, device=run.device)
    if isinstance(examples, Images):  # they stay in eval mode, which freezes the norms' statistics
        examples.augment = run.method == "adamw"
        size, steps = 64, 10 * math.ceil(len(labels) / 64)
    else:
        model.train()
        size, steps = (128, 10 * math.ceil(len(labels) / 128)) if len(labels) > 5000 else (64, 200)
    if run.quick:
        steps = 2

    backbone_rate, centre_rate = RATES[TASKS[run.task].backbone]
    groups = [
        {"params": model.parameters(), "lr": backbone_rate},
        {"params": [centres], "lr": centre_rate},
    ]
    optimiser = torch.optim.AdamW(groups)
    warm = math.ceil(steps / 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, (steps - step) / (steps - warm))
    )
    batches = (rows for _ in range(steps) for rows in torch.randperm(len(labels)).split(size))
    for rows in itertools.islice(batches, steps):
        cosines = examples.embed(model, rows) @ functional.normalize(centres).T
        own = targets[rows]
        logits = SCALE * (cosines - MARGIN * functional.one_hot(own, len(centres)))
        optimiser.zero_grad()
        functional.cross_entropy(logits, own).backward()
        optimiser.step()
        schedule.step()
    model.eval()
    return nearest(centres.detach().cpu().numpy())
