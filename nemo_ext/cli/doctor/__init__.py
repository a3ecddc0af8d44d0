"""Check the installation: versions, the YAML names, and which backends run and agree with the reference.

Exits with status 1 if anything failed, and gives the fix for each failure.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(args: argparse.Namespace) -> int:
    from nemo_ext.cli.doctor.command import count_failures

    return int(count_failures() > 0)
