"""The readers of `arctune.model.export`, under the name by which the trainer imports them."""

from arctune.model.export import (
    Header,
    Parts,
    inherited_metadata,
    loss_metadata,
    read_header,
    read_parts,
    recorded_loss,
)

__all__ = [
    "Header",
    "Parts",
    "inherited_metadata",
    "loss_metadata",
    "read_header",
    "read_parts",
    "recorded_loss",
]
