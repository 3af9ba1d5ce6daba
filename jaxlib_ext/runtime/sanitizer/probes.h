// The contract between sanitized code and the runtime.
//
// Every probe is `Status (Context*, const int64_t* arguments, const char*
// format, const int64_t* values, int64_t value_count)`. The format says what
// the kernel is doing, and where. Among the arguments, a list is its length and
// then its items, a buffer is an address and a number, and a box is a list of
// first indices and then last ones.
//
//   smalti_probe_    Arguments
//   start            origins, whether races are looked for, whether they only
//                    warn. Precedes all others.
//   shard            buffer, list: the index of its first element in the array
//                    of which it is a part. Reports give indices in that.
//
//   shadow           buffer, initial origin, whether it is an output, bytes of
//                    shadow for each element, shape. Returns the shadow, or
//                    null, in place of a Status.
//   tainted_read     origin: a read has just given values of it.
//   sink             origin: a value of it is used, which fails the call.
//   write            output, box: it may have been given tainted values.
//   visit            buffer, step, whether revisits are allowed, box.
//
//   access           buffer; whether it writes, is atomic, and frees the
//                    memory; itemsize, shape, and a footprint.
//   step_access      a key that steps share if they run in order, then as
//                    access.
//   loop             its number: a parallel loop is about to start.
//   loop_access      that number, the step, then as access.
//   forget           buffer: it has been allocated anew.
//   issue            queue or zero. The accesses until `issued` are one copy.
//   issued           -.
//   signal           cell, amount; whether it must be consumed, says that a
//                    copy's source is read, and that its destination is
//                    written; the arrivals in a barrier's phase, or zero.
//   waited           cell, at least, decrement.
//   drained          queue, how many may still be in flight.
//   reset            first cell, count.
//
// A footprint is in bytes: whether it is scattered, an offset, a width, then a
// list of sizes each with its stride. If it is scattered, the offset is the
// address of an array of offsets, -1 where there is none, and the list is just
// that array's length.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_PROBES_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_PROBES_H_

#include <cstdint>
#include <map>
#include <string>

namespace smalti::runtime::sanitizer {

// The addresses of the probes, by name.
std::map<std::string, uintptr_t> ProbeSymbols();

// Whether a race has been met since the last call that looks for them began.
bool RaceFound();

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_PROBES_H_
