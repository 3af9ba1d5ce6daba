"""`smalti profile`."""

import argparse
import sys

import smalti
from smalti.cli import output, script

_DEFAULT_CHIP = "tpu-v5e"
_FORMATS = ("text", "json", "html", "trace")
_EPILOG = """\
The script runs, on a virtual chip, and each call of a kernel is timed with the scalars that it was
given. A function that is passed to `jax.eval_shape` is timed without running. While the report is
not text and goes to standard output, what the script prints goes to standard error.

examples:
  smalti profile --chip tpu-v6e train.py --steps 1
  smalti profile -o profile.html attention.py
  smalti profile --format trace -o trace.json attention.py    # For ui.perfetto.dev.

exit status:
  0  every kernel was timed
  1  one could not be, or none was called
  2  the command line is wrong
  3  the script failed, so it may have more"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
  script.add_arguments(parser, default_chip=f"the script's own, or {_DEFAULT_CHIP}")
  output.add_arguments(parser, _FORMATS)
  parser.epilog = _EPILOG


def run(options: argparse.Namespace) -> int:
  script.prepare(options)
  destination = output.Destination(options, _FORMATS)
  try:
    smalti.enable(options.chip or _DEFAULT_CHIP, fallback=True)
    # Only now is JAX's version known to be right.
    from smalti.pallas.profile import recording
    from smalti.pallas.report import profile_text

    recorder = recording.Recorder(options.chip or _DEFAULT_CHIP, overrides=bool(options.chip))
  except (ValueError, RuntimeError) as error:
    options.parser.error(str(error))
  with destination.kept_clean(), recorder.recording():
    status = script.execute(options)
  profile, failures = recorder.profile()
  if destination.form == "text":
    content = profile_text.render(profile, colour=destination.has_colour)
  else:
    content = getattr(profile, f"to_{destination.form}")()
  destination.write(content, profile_text.summary(profile))
  for failure in failures or ["No Pallas kernel was called."] * (not profile.kernels):
    print(f"smalti profile: {failure}", file=sys.stderr)
  return 1 if failures else 3 if status else int(not profile.kernels)
