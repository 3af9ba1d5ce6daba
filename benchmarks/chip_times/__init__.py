"""The profiler against timings from real chips. docs/timing-accuracy.md has the results."""
