"""`smalti bench`: kernels under Smalti, timed beside their peers."""

from smalti.cli.bench.command import add_arguments as add_arguments
from smalti.cli.bench.command import run as run
