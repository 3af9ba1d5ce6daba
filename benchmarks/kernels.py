"""`smalti bench` as a Bazel target: the shipped kernels beside their peers."""

import argparse
import sys

from smalti.cli.bench import command

if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  command.add_arguments(parser)
  sys.exit(command.run(parser.parse_args()))
