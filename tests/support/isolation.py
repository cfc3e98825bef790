"""Runs a function in a process of its own, so that a crash or a hang fails one test."""

import faulthandler
import multiprocessing
import os
import traceback

import pytest

# Forks of a server that has the imports done start in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["onnxruntime", "pytest", "arctune.cli.finetune"])


def _serve(pipe, environment, function, arguments):
    faulthandler.enable(2)
    os.environ.clear()
    os.environ.update(environment)
    try:
        pipe.send((True, function(*arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def isolated(function, *arguments, seconds=600):
    """Returns the function's result. It must come from a helper module, not a test file."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_serve, args=(theirs, dict(os.environ), function, arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            pytest.fail(f"{function.__name__} took over {seconds} s", pytrace=False)
        succeeded, result = ours.recv()
    except EOFError:
        process.join()
        succeeded, result = False, f"{function.__name__} ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join()
        ours.close()
    if not succeeded:
        pytest.fail(result, pytrace=False)
    return result
