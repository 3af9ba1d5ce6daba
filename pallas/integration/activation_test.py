"""Tests of switching Smalti on and off."""

import contextlib
import os
import threading
from concurrent import futures
from unittest import mock

import jax
from absl.testing import absltest, parameterized

import smalti
from smalti.pallas import chips
from smalti.pallas.integration import hook, settings


def chip_name():
  return settings.current().chip.name


class ActivationTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.addCleanup(smalti.disable)

  def test_enable_and_disable(self):
    self.assertIsNone(settings.current())
    smalti.enable()
    self.assertEqual(settings.current(), settings.Settings(None, False, False))
    smalti.enable("h100", sanitize=True, fallback=True)
    self.assertEqual(settings.current(), settings.Settings(chips.CHIPS["h100"], True, True))
    smalti.disable()
    smalti.disable()
    self.assertIsNone(settings.current())

  def test_blocks_nest_and_survive_exceptions(self):
    smalti.enable("tpu-v4")
    with smalti.enabled("h100"):
      with self.assertRaises(KeyError), smalti.enabled():
        self.assertEqual(jax.default_backend(), "cpu")
        raise KeyError
      self.assertEqual((chip_name(), jax.default_backend()), ("h100", "gpu"))
    self.assertEqual((chip_name(), jax.default_backend()), ("tpu-v4", "tpu"))

  def test_a_change_inside_a_block_ends_with_it(self):
    smalti.enable("tpu-v4")
    with smalti.enabled("h100"):
      smalti.disable()
      self.assertIsNone(settings.current())
    self.assertEqual(chip_name(), "tpu-v4")

  def test_other_threads_see_the_settings(self):
    with futures.ThreadPoolExecutor(1) as pool, smalti.enabled("tpu-v6e"):
      self.assertEqual(pool.submit(chip_name).result(), "tpu-v6e")

  @parameterized.named_parameters(
    ("block", lambda: smalti.enabled("tpu-v4").__enter__()),
    ("another_chip", lambda: smalti.enabled("h100", sanitize=True).__enter__()),
    ("enable", smalti.enable),
    ("disable", smalti.disable),
  )
  def test_another_thread_cannot_change_the_settings_of_a_block(self, change):
    with futures.ThreadPoolExecutor(1) as pool, smalti.enabled("tpu-v4", sanitize=True):
      with self.assertRaisesRegex(RuntimeError, "MainThread.*chip='tpu-v4', sanitize=True"):
        pool.submit(change).result()
      self.assertEqual(settings.current(), settings.Settings(chips.CHIPS["tpu-v4"], True))
    self.assertIsNone(settings.current())

  def test_another_thread_may_cover_enable_but_not_its_sanitizer(self):
    def block():
      with smalti.enabled("h100"):
        return chip_name()

    with futures.ThreadPoolExecutor(1) as pool:
      smalti.enable("tpu-v4")
      self.assertEqual(pool.submit(block).result(), "h100")
      smalti.enable("tpu-v4", sanitize=True)
      self.assertRaisesRegex(RuntimeError, "sanitize=True", pool.submit(block).result)
    self.assertTrue(settings.current().sanitize)

  def test_overlapping_blocks_leave_nothing_behind(self):
    entered, leave = threading.Event(), threading.Event()

    def other():
      with smalti.enabled("tpu-v4"):
        entered.set()
        leave.wait(60)

    thread = threading.Thread(target=other)
    with smalti.enabled("tpu-v4"):
      thread.start()
      entered.wait(60)
    still = chip_name()
    leave.set()
    thread.join()
    self.assertEqual(still, "tpu-v4")
    self.assertIsNone(settings.current())
    self.assertEqual(jax.default_backend(), "cpu")

  def test_threads_that_start_together_take_turns_to_install_the_hook(self):
    both_inside, met = threading.Barrier(2), []

    def install():
      with contextlib.suppress(threading.BrokenBarrierError):
        met.append(both_inside.wait(0.2))

    with mock.patch.object(hook, "install", install), futures.ThreadPoolExecutor(2) as pool:
      list(pool.map(smalti.enable, [None, None]))
    self.assertEmpty(met)

  def test_jit_retraces_when_a_setting_changes(self):
    seen = []
    f = jax.jit(lambda x: (seen.append(settings.current()), x)[1])
    for options in ({}, {"chip": "v5e"}, {"sanitize": True}, {"fallback": True}, {"chip": "v5e"}):
      with smalti.enabled(**options):
        f(1)
    f(1)
    self.assertLen(seen, 5)
    self.assertLen(set(seen), 5)

  def test_unknown_chip_changes_nothing(self):
    smalti.enable("tpu-v4")
    with self.assertRaisesRegex(ValueError, "Unknown chip"):
      smalti.enable("tpu-v99")
    with self.assertRaisesRegex(ValueError, "Unknown chip"), smalti.enabled("tpu-v99"):
      pass
    self.assertEqual(chip_name(), "tpu-v4")
    self.assertEqual(jax.devices()[0].device_kind, "TPU v4")

  def test_the_environment_can_add_the_sanitizer(self):
    with mock.patch.dict(os.environ, SMALTI_SANITIZE="1"), smalti.enabled():
      self.assertTrue(settings.current().sanitize)


if __name__ == "__main__":
  absltest.main()
