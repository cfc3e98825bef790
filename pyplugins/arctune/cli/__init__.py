"""The `arctune` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from arctune.errors import ArctuneError

# subcommand -> its line in the help. The module is its name, with "_" for "-".
_COMMANDS = {
    "finetune": "train a model on your examples, and export it",
    "inspect": "show what can train in a backbone, and the memory it takes",
    "predict": "classify texts, images or vectors with a trained model",
    "evaluate": "score a trained model on labelled examples",
    "enroll": "add or remove classes without training again",
    "threshold": "show, calibrate or set the score below which an input is unknown",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(
        prog="arctune", description="Fine-tune ONNX models where they are deployed."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if arguments[:1] == [name]:
            module = importlib.import_module(f"arctune.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        return args.run(args) or 0
    except ArctuneError as error:
        print(f"arctune: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"arctune: Out of memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"arctune: Interrupted. {interrupt}".rstrip(), file=sys.stderr)
        return 130
