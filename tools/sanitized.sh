#!/usr/bin/env bash
# Usage: sanitized.sh asan|tsan PROGRAM [ARGUMENT...]
# Runs a test or binary of a sanitizer build. Python is not built with the sanitizer, so its
# runtime has to be preloaded for the extensions to find it.
set -euo pipefail
sanitizer=$1
shift

export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=halt_on_error=1
command=(env)
if [[ $(head -c 2 "$1" | tr -d '\0') == '#!' ]]; then
  # libstdc++ too, or the runtime finds no __cxa_throw to forward to.
  command+=("LD_PRELOAD=$(gcc -print-file-name="lib$sanitizer.so") libstdc++.so.6")
  # Python frees little at exit. XLA synchronises with atomics that the sanitizer cannot see, so
  # its calls of memcpy and free would all look like races.
  export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
  TSAN_OPTIONS+=:ignore_interceptors_accesses=1:detect_deadlocks=0:report_thread_leaks=0
fi
# Older runtimes cannot map their shadow memory under a recent kernel's address randomisation.
if setarch -R true 2>/dev/null; then command=(setarch -R "${command[@]}"); fi
exec "${command[@]}" "$@"
