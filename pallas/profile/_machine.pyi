"""Runs a skeleton in simulated time, which is in picoseconds. machine.h has the instructions."""

from collections.abc import Sequence

import numpy as np

UNKNOWN: int
OPCODES: list[str]

class Machine:
  def __init__(
    self,
    code: np.ndarray,  # A row for each instruction: opcode, d, a, b, c.
    registers: np.ndarray,
    memory: np.ndarray,
    costs: Sequence[tuple[float, float, Sequence[tuple[int, float, float]]]],
    units: int,
    sites: int,
    max_events: int,
    /,
  ) -> None: ...
  def advance(self, jumps: int, /) -> bool:
    """Goes on for about so many jumps, and returns whether all agents have ended."""
  def time(self) -> int: ...
  def tasks(self) -> list[tuple[int, float, float]]:
    """For each: how often it ran, its whole quantity, and its whole time."""
  def sites(self) -> list[tuple[int, float, float]]:
    """For each: how often it stalled or guessed, how often it hung, and its whole time."""
  def events(self) -> list[tuple[int, int, int, int, int]]:
    """The agent, the task or `~site`, the start, the end and the quantity."""
  def agents(self) -> list[tuple[int, int, int]]:
    """For each: its parent or -1, its first instruction, and its index in its fork."""
