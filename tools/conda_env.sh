#!/usr/bin/env bash
# Usage: conda_env.sh PACKAGE=VERSION
# Installs one conda-forge package into the user's cache, once, and prints its prefix.
set -euo pipefail
spec=$1
tools=$(dirname "${BASH_SOURCE[0]}")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/smalti-build
prefix=$cache/${spec/=/-}

install_with_conda() {
  local client
  for client in micromamba mamba conda; do
    command -v "$client" >/dev/null || continue
    rm -rf "$prefix"
    "$client" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "$spec" && return
  done
  return 1
}

# Rattler is a conda client that pip can install.
install_with_rattler() {
  rm -rf "$prefix"
  python3 -m pip install --quiet --upgrade --require-hashes --no-deps --target "$cache/rattler" \
    --requirement "$tools/requirements/rattler.txt" &&
    PYTHONPATH=$cache/rattler python3 "$tools/conda_install.py" "$spec" "$prefix"
}

mkdir -p "$cache"
exec 9>"$prefix.lock"
if command -v flock >/dev/null; then flock 9; fi
# A conda prefix cannot be moved into place, so a marker tells that it is whole.
if [[ ! -e $prefix/.complete ]]; then
  echo "Installing $spec from conda-forge into $prefix" >&2
  { install_with_conda || install_with_rattler; } >&2
  touch "$prefix/.complete"
fi
echo "$prefix"
