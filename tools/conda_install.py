"""Installs a conda-forge package with Rattler. Runs under the machine's own python3.

Usage: conda_install.py SPEC PREFIX
"""

import asyncio
import os
import sys

import rattler


async def install(spec: str, prefix: str) -> None:
  records = await rattler.solve(
    ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
  )
  await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
  asyncio.run(install(*sys.argv[1:]))
  os._exit(0)  # Rattler's threads can crash the interpreter while it shuts down.
