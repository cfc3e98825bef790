"""The command line's subcommands, as parsers."""

import argparse

from arctune.cli import _COMMANDS, _add_arguments


def command_parsers():
    parsers = {name: argparse.ArgumentParser(prog=f"arctune {name}") for name in _COMMANDS}
    for name, parser in parsers.items():
        _add_arguments(parser, name)
    return parsers
