"""Saved Paddle programs as arctune models.

The program is cut at each op that arctune has: the op's operands become outputs, and its results
become inputs. paddle2onnx converts what is left, and arctune nodes then close the cuts.
"""

import sys
import tempfile
from os import PathLike
from pathlib import Path

import onnx

from arctune.errors import InputError
from arctune.graph import storage
from arctune.importers.paddle import launcher
from arctune.importers.paddle.cutting import cut
from arctune.importers.paddle.joining import join
from arctune.importers.paddle.saved import check_weights, find_files, is_json, read_program
from arctune.ops import make_portable
from arctune.utils.files import check_destinations

__all__ = ["import_paddle"]

Location = str | PathLike[str]


def import_paddle(
    program: Location,
    out: Location | None = None,
    *,
    params: Location | None = None,
    python: Location | None = None,
) -> onnx.ModelProto:
    """Converts what `paddle.jit.save` or `save_inference_model` wrote into a portable model.

    Args:
        program: The `.json` or `.pdmodel` file, the prefix it was saved under, or its folder.
        out: Also write the model to this file.
        params: The weights, if they are not in the `.pdiparams` file of the same name.
        python: The interpreter, or the virtual environment, that has paddlepaddle and
            paddle2onnx; by default this one.
    """
    path, weights = find_files(Path(program).expanduser(), params and Path(params).expanduser())
    destination = Path(out).expanduser() if out else None
    check_destinations([destination], [path, weights])
    interpreter = launcher.find_python(python or sys.executable)
    with tempfile.TemporaryDirectory(prefix="arctune-paddle-") as name:
        folder = Path(name)
        source = path if is_json(path) else launcher.translate(interpreter, path, folder)
        pieces = read_program(source, path, cut)
        check_weights(weights, pieces.weights, path)
        rest = launcher.export(
            interpreter, pieces.rest, weights if pieces.weights else None, path, folder
        )
    model = make_portable(join(rest, pieces))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"paddle2onnx made an invalid model of {path}: {error}") from error
    if destination:
        storage.save(model, destination)
    return model
