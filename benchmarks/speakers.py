"""Who is speaking, on words that training never heard, beside logistic regression.

FOLDER is `recordings` of the Free Spoken Digit Dataset (Jakobovski and others, CC BY-SA 4.0), whose
files are named digit_speaker_take. The digits 0 to 4 train, and 5 to 9 test.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import arctune
from arctune.data import find_backbone, open_dataset
from arctune.data.inputs import Inputs
from arctune.train.examples import embed_rows
from arctune.train.opening import open_inputs
from arctune.train.settings import Settings
from arctune.utils.threads import limited

RECIPE = runpy.run_path(str(Path(__file__).parents[1] / "models" / "speakers.py"))

Clips = tuple[list[Path], list[str]]


def clips(folder: Path, digits: str, takes: int) -> Clips:
    files = sorted(folder.glob(f"[{digits}]_*.wav"))
    files = [file for file in files if int(file.stem.split("_")[2]) < takes]
    return files, [file.stem.split("_")[1] for file in files]


def logistic_regression(
    location: str, embedding: str, train: Clips, test: Clips
) -> dict[str, float]:
    """On the embeddings that `finetune` starts from."""
    given = (location, find_backbone(location), None, Settings(embedding=embedding), None, None)
    backbone, inputs, width = open_inputs(train, *given)
    held = Inputs(open_dataset(test, like=inputs.data), inputs.preprocessor, backbone.whole)
    x, x_test = (embed_rows(backbone, width, rows, "cpu", True)[:] for rows in (inputs, held))
    peers = {
        "logistic regression": LogisticRegression(max_iter=5000),
        "the same, standardised": make_pipeline(
            StandardScaler(), LogisticRegression(max_iter=5000)
        ),
    }
    return {name: peer.fit(x, train[1]).score(x_test, test[1]) for name, peer in peers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--backbone", default="facebook/wav2vec2-base-960h", help="or 'small'")
    parser.add_argument("--takes", type=int, default=50, help="of each digit by each speaker")
    parser.add_argument("--embedding", help="a tensor, in the place of the one that is chosen")
    parser.add_argument("--effort", type=float, default=1.0, help="0 trains no backbone weights")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    train, test = (clips(args.folder, digits, args.takes) for digits in ("0-4", "5-9"))
    with tempfile.TemporaryDirectory() as folder, limited(args.threads):
        backbone, settings = args.backbone, {"embedding": args.embedding, "effort": args.effort}
        if backbone == "small":  # the recipe's untrained network
            backbone, settings = str(Path(folder, "small.onnx")), RECIPE["FROM_SCRATCH"]
            onnx.save(RECIPE["small_tdnn"](0), backbone)
        started, out = time.process_time(), Path(folder, "speakers.onnx")
        report = arctune.finetune(train, out, backbone=backbone, eval=test, **settings)
        print(report.to_text(), f"\n{time.process_time() - started:.0f} s of CPU", flush=True)
        results = {"arctune": report.accuracy or np.nan}
        results |= logistic_regression(backbone, str(report.facts["embedding"]), train, test)
    for name, accuracy in results.items():
        print(f"{name:35}{accuracy:.1%}")


if __name__ == "__main__":
    main()
