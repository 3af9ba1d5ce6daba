"""The time of a function on a chip, from a model of the chip. docs/timing-model.md has the method.

program   finds the kernels, how often each runs, and what XLA does around them
skeleton  compiles a kernel's indices, branches, copies and waits, with tasks for its arithmetic
machine   runs that in simulated time
model     is what a chip supplies: the tasks of a kernel, and what each costs
"""
