"""Margin losses in the ways that people write them in PyTorch, and their export to ONNX."""

import io
import math
import warnings

import onnx
import torch
import torch.nn.functional as F

SCALE, MARGIN = 30.0, 0.4


def acos(c):
    return torch.cos(torch.acos(c) + MARGIN)


def acos_clamped(c):
    return acos(c.clamp(-1, 1))


def acos_epsilon(c):
    return acos(c.clamp(-1 + 1e-7, 1 - 1e-7))


def angle_sum(c):
    return c * math.cos(MARGIN) - torch.sqrt(1.0 - c.pow(2)) * math.sin(MARGIN)


def angle_sum_clamped(c):
    return c * math.cos(MARGIN) - (1.0 - c * c).clamp(0, 1).sqrt() * math.sin(MARGIN)


def cosface(c):
    return c - MARGIN


def combined(c):
    return torch.cos(1.2 * torch.acos(c) + 0.3) - 0.2


def easy_margin(c):
    return torch.where(c > 0, angle_sum_clamped(c), c)


def past_pi(c):
    threshold, penalty = math.cos(math.pi - MARGIN), math.sin(math.pi - MARGIN) * MARGIN
    return torch.where(c > threshold, angle_sum_clamped(c), c - penalty)


def one_hot(c, label, move):
    hot = F.one_hot(label, c.shape[1]).to(c.dtype)
    return hot * move(c) + (1.0 - hot) * c


def scattered_mask(c, label, move):
    hot = torch.zeros_like(c).scatter_(1, label.view(-1, 1).long(), 1)
    return c + (move(c) - c) * hot


def where(c, label, move):
    return torch.where(label[:, None] == torch.arange(c.shape[1]), move(c), c)


def scatter(c, label, move):
    return c.scatter(1, label[:, None], move(c.gather(1, label[:, None])))


def index_put(c, label, move):
    rows, c = torch.arange(c.shape[0]), c.clone()
    c[rows, label] = move(c[rows, label])
    return c


def labelled_rows(c, label, move):
    """Only the rows whose label is not -1 are moved, as in Partial FC."""
    rows, c = torch.where(label != -1)[0], c.clone()
    c[rows, label[rows].view(-1)] = move(c[rows, label[rows].view(-1)])
    return c


def through_angles(c, label, _move):
    """Every entry goes to its angle and back, as in InsightFace's CombinedMarginLoss."""
    rows, angles = torch.where(label != -1)[0], c.acos()
    angles[rows, label[rows]] = angles[rows, label[rows]] + MARGIN
    return angles.cos()


class MarginLoss(torch.nn.Module):
    def __init__(self, place, move, classes=12, width=8, **options):
        super().__init__()
        self.place, self.move, self.options = place, move, options
        generator = torch.Generator().manual_seed(0)
        self.centres = torch.nn.Parameter(torch.randn(classes, width, generator=generator))

    def forward(self, embeddings, labels):
        cosines = F.linear(F.normalize(embeddings), F.normalize(self.centres))
        logits = self.place(cosines, labels, self.move) * SCALE
        return F.cross_entropy(logits, labels, **self.options)


def export(module, *, dynamo, opset=18, batch=None, width=8, classes=12):
    """The module as an ONNX model of `embeddings` and `labels`; a batch of None is dynamic."""
    rows = batch or 6
    inputs = torch.randn(rows, width), torch.arange(rows) % classes
    names = ["embeddings", "labels"]
    options = {"input_names": names, "opset_version": opset, "dynamo": dynamo}
    module = _Call(module).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = None if batch else [{0: torch.export.Dim.DYNAMIC}] * 2
            program = torch.onnx.export(
                module, inputs, dynamic_shapes=shapes, verbose=False, **options
            )
            return program.model_proto
        file = io.BytesIO()
        axes = None if batch else {name: {0: "batch"} for name in names}
        torch.onnx.export(module, inputs, file, dynamic_axes=axes, **options)
    return onnx.load_from_string(file.getvalue())


class _Call(torch.nn.Module):
    """Hides a loss's optional arguments from the exporter."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, embeddings, labels):
        return self.loss(embeddings, labels)
