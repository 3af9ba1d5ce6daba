"""`smalti explain`: a check whose text also has each kernel's grid and lines."""

import argparse

from smalti.cli import check

add_arguments = check.add_arguments


def run(options: argparse.Namespace) -> int:
  return check.run(options, explain=True)
