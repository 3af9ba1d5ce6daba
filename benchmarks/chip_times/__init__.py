"""The profiler's accuracy, against timings from real chips. docs/profiling.md has the results."""
