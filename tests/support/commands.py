"""The command line's subcommands, as parsers."""

import argparse
import importlib

from arctune.cli import _COMMANDS


def command_parsers():
    parsers = {name: argparse.ArgumentParser(prog=f"arctune {name}") for name in _COMMANDS}
    for name, parser in parsers.items():
        importlib.import_module(f"arctune.cli.{name.replace('-', '_')}").add_arguments(parser)
    return parsers
