#!/usr/bin/env bash
# Prints the path of a Python that can build Smalti, installing one if the machine has none.
set -euo pipefail

# Each candidate is run, because a pyenv shim can be on PATH and still fail.
try() {
  "$1" - 2>/dev/null <<'PYTHON' && exit 0
import ensurepip, os, sys, sysconfig, venv
assert sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
print(os.path.realpath(sys.executable))
PYTHON
  return 0
}

if [[ -n ${SMALTI_PYTHON:-} ]]; then
  try "$SMALTI_PYTHON"
  echo "SMALTI_PYTHON=$SMALTI_PYTHON is not Python 3.12 or newer with venv and headers." >&2
  exit 1
fi
for candidate in python3.12 python3.13 python3.14 python3 \
  "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-4].*/bin/python3; do
  try "$candidate"
done
if prefix=$("$(dirname "${BASH_SOURCE[0]}")/conda_env.sh" python=3.12); then
  try "$prefix/bin/python3"
fi
echo "Install Python 3.12 or newer, with venv and headers; or micromamba, to have it fetched." >&2
exit 1
