"""A kind of input needs only its class and its entry in the table."""

from dataclasses import dataclass

import numpy as np

import arctune
from arctune.data import Dataset, load_preprocessor, open_dataset
from arctune.data.modalities import MODALITIES
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.model.backbone import read_model
from support.training import blobs


@dataclass
class Spectra(FeaturePreprocessor):
    kind = "spectra"


def test_a_new_kind_trains_and_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setitem(MODALITIES, Spectra.kind, Spectra)
    data = Dataset(**vars(open_dataset(blobs(noise=0.1))) | {"kind": Spectra.kind})
    report = arctune.finetune(data, tmp_path / "out.onnx", eval=data, epochs=1)
    assert report.accuracy == 1
    assert isinstance(load_preprocessor(read_model(tmp_path / "out.onnx")), Spectra)


def test_rows_are_shown_as_themselves_or_by_their_place():
    texts, vectors = open_dataset(["a b", "c"], labelled=False), open_dataset(blobs())
    assert MODALITIES["text"].shown(texts, np.array([1])) == ["c"]
    assert MODALITIES["features"].shown(vectors, slice(2, 3)) == [vectors.place(2)]
