#!/usr/bin/env bash
# Rewrites tools/requirements/*.txt from the *.in files beside them. Needs uv (pip install uv).
# Locked versions stay unless the arguments, which go to `uv pip compile`, say otherwise:
#   tools/relock.sh --upgrade-package numpy
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/requirements"

lock() {
  uv pip compile --quiet --universal --python-version=3.12 --generate-hashes --no-annotate \
    --custom-compile-command=tools/relock.sh --output-file="$1.txt" "$1.in" "${@:2}"
}

lock base "$@"

# The others are installed over the base environment: they agree with it, and repeat none of it.
over_base=(--constraint=base.txt)
for package in $(sed -n 's/==.*//p' base.txt); do
  over_base+=("--no-emit-package=$package")
done
for input in *.in; do
  [[ $input == base.in ]] || lock "${input%.in}" "${over_base[@]}" "$@"
done
