"""What the sanitizer's tests share: reading a report, and naming the lines that it should name."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from absl.testing import parameterized

import smalti
from smalti.tests import harness  # noqa: F401  It makes every pass verify its result.


def line(kernel: Callable[..., Any], mark: str) -> str:
  """How a report names the line of `kernel` that ends in the comment `# mark`."""
  lines, first = inspect.getsourcelines(kernel)
  (offset,) = (i for i, text in enumerate(lines) if text.rstrip().endswith(f"# {mark}"))
  return f"{inspect.getfile(kernel)}:{first + offset}"


class SanitizerTestCase(parameterized.TestCase):
  chip: str | None = "tpu-v5p"
  sanitize = True

  def setUp(self) -> None:
    super().setUp()
    self.enter_context(smalti.enabled(self.chip, sanitize=self.sanitize))

  @contextlib.contextmanager
  def reports(self, *parts: str) -> Iterator[None]:
    """The code inside must fail with a report that has all of `parts`."""
    # JAX raises the second kind once a jitted function has taken its fast path.
    with self.assertRaises((jax.errors.JaxRuntimeError, ValueError)) as caught:
      yield
    for part in parts:
      self.assertRegex(str(caught.exception), re.escape(part) + r"(?!\d)")


def run(f: Callable[..., Any], *args: Any) -> Any:
  return jax.block_until_ready(jax.jit(f)(*args))
