#!/usr/bin/env bash
# Rewrites tools/requirements/*.txt from the *.in files beside them, and from tools/jax_releases.bzl.
# Needs uv (pip install uv). Locked versions stay unless the arguments, which go to `uv pip compile`,
# say otherwise:
#   tools/relock.sh --upgrade-package numpy
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/requirements"

# Locks what standard input asks for as $1.txt.
lock() {
  uv pip compile --quiet --universal --python-version=3.12 --generate-hashes --no-annotate \
    --custom-compile-command=tools/relock.sh --output-file="$1.txt" - "${@:2}"
}

# The options of a lock that is installed over $1.txt: it agrees with that, and repeats none of it.
over() {
  echo "--constraint=$1.txt"
  sed -n 's/\([^ ]*\)==.*/--no-emit-package=\1/p' "$1.txt"
}

lock base "$@" <base.in
for release in $(sed -n 's/^ *"\([0-9.]*\)",$/\1/p' ../jax_releases.bzl); do
  printf 'jax==%s\njaxlib==%s\n' "$release" "$release" | lock "jax-$release" $(over base) "$@"
done

# The others go with the newest release, unless they pin one, which they then bring along.
for input in *.in; do
  [[ $input != base.in ]] || continue
  over_jax=$(grep -qE '^jax(\[.*\])?==' "$input" || over "jax-$release")
  lock "${input%.in}" $(over base) $over_jax "$@" <"$input"
done
