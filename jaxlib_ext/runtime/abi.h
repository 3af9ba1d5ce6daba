// The contract between generated code and the runtime.
//
// A nonzero Status means "stop": the code that gets one returns it at once.
//
// In a format, `{}` takes the next of `values` as a signed integer, `{u}` as an
// unsigned one, `{f}` as the bits of a double and `{b}` as a bool. `{{` and
// `}}` are braces. `{%5.2f}` or `{%x}` is a conversion of printf's.

#ifndef JAXLIB_EXT_RUNTIME_ABI_H_
#define JAXLIB_EXT_RUNTIME_ABI_H_

#include <cstdint>
#include <map>
#include <string>

namespace smalti::runtime {

// One thread of control: a worker, or a member of a fork. Opaque to kernels,
// and not to be shared between members.
struct Context;

using Status = int32_t;

// `smalti_main`, a kernel's one entry, called once on each worker with
// denormals flushed. `buffers` holds the call's operands, then its results.
// `arena` is the worker's own and page-aligned; the kernel's `zeroed` parts are
// zero, and the rest is left over from earlier calls.
using Main = Status (*)(Context*, void** buffers, char* arena);

using Member = Status (*)(Context*, void* env, char* arena, int64_t index);

// `frame` is the thread's own, and holds what it left there in piece `previous`
// of the same loop. That is -1 at first.
using Piece = void (*)(void* env, int64_t index, int64_t previous, char* frame);

extern "C" {

// Work and errors.

// Each task below `count` goes to one worker, in no fixed order. INT64_MAX if
// none is left, or if the call is stopping. All of a call's workers must give
// the same count.
int64_t smalti_next_task(Context* context, int64_t count);

// Notes that a task writes `count` runs of `length` bytes, `stride` apart. If
// two workers turn out to have written the same byte, the call is run again on
// one. So nothing that is logged may be read.
void smalti_log_write(Context* context, char* address, int64_t length,
                      int64_t count, int64_t stride);

// When the call ends, the elements of `array` that no task has logged become
// copies of `element`. Every worker asks for this, before its first task.
void smalti_fill_unlogged(Context* context, char* array, int64_t bytes,
                          const char* element, int64_t itemsize);

// Runs pieces 0 to count - 1, on several threads if the call has only one
// worker and there are cores to spare. A piece cannot fail or wait. `frame` is
// the calling thread's.
void smalti_share(Context* context, Piece piece, void* env, int64_t count,
                  char* frame, int64_t frame_bytes);

// Records the call's error. Of several, the lowest task's is kept.
void smalti_fail(Context* context, const char* format, const int64_t* values);

// Writes to Python's `sys.stdout`, whole lines at a time.
void smalti_print(Context* context, const char* format, const int64_t* values);

// Nonzero after Ctrl-C or a failure. A task below the one that failed runs to
// its end, so that the error does not depend on timing.
Status smalti_poll(Context* context);

// As smalti_poll, and lets other members run: for loops that watch memory.
Status smalti_yield(Context* context);

// Callbacks. The arguments are sent one by one, and then the results received.

void smalti_send_to_host(Context* context, const char* data, int64_t bytes);

// Runs the call's callback `index`. If that raises, the format says where.
Status smalti_call_host(Context* context, int64_t index, const char* format,
                        const int64_t* values);

void smalti_receive_from_host(Context* context, char* data, int64_t bytes);

// Tracing NaNs and infinities: see origin_log.h.

int64_t smalti_note_origin(Context* context, const int64_t* shape, int64_t rank,
                           const char* format, const int64_t* values);

// Records the call's error: the message, and a line for the origin.
Status smalti_report_origin(Context* context, int64_t number,
                            const char* format, const int64_t* values);

// Copies. `geometry` is the shape, then the destination's strides, then the
// source's, in bytes. A size of zero or less copies nothing. The two sides may
// overlap: the source is read before the destination is written.

void smalti_copy(char* dst, const char* src, int64_t rank, int64_t itemsize,
                 const int64_t* geometry);

// As smalti_copy, but another thread may do it later, if the call has only one
// worker and there are cores to spare. Queued copies take effect in order, and
// all have when the call ends. Any other access to memory that one may touch,
// but a read of its source, must follow smalti_await_copies.
void smalti_queue_copy(Context* context, char* dst, const char* src,
                       int64_t rank, int64_t itemsize, const int64_t* geometry);

// Finishes the queued copies and the deferred fills that touch
// [address + first, address + end).
void smalti_await_copies(Context* context, const char* address, int64_t first,
                         int64_t end);

// Members and semaphores. The members of a worker's forks share its thread,
// and change places only in smalti_fork, _wait, _yield, _device_barrier and
// _lockstep. A semaphore is an int64 in kernel memory, used by one worker or by
// the devices of a collective call.

// Runs members 0 to count - 1 and returns when all are done. Member i gets
// `arena + i * arena_stride`, and a stack of 512 KiB. Forks nest.
Status smalti_fork(Context* context, Member member, void* env, int64_t count,
                   char* arena, int64_t arena_stride);

void smalti_signal(Context* context, int64_t* cell, int64_t amount);

// Waits until `*cell >= at_least`, then subtracts `decrement`. The format says
// who waits on what; a deadlock error adds the device and both counts.
Status smalti_wait(Context* context, int64_t* cell, int64_t at_least,
                   int64_t decrement, const char* format,
                   const int64_t* values);

// The same as loading the cell.
int64_t smalti_read(Context* context, const int64_t* cell);

// Devices. A collective call starts when every device has reached it, and ends
// on all of them at once, so each one's buffers and arena are valid throughout.
// Each device has one worker. Any other call is device 0 of 1.

// The logical id: the row-major position in the mesh.
int64_t smalti_device(Context* context);
int64_t smalti_device_count(Context* context);

// Given an address within one of this device's buffers or its arena, the same
// place on logical device `device`. Null if there is no such device, with the
// error recorded: the format says who asks. To reach another member's arena,
// add a multiple of the fork's stride.
char* smalti_peer(Context* context, const char* address, int64_t device,
                  const char* format, const int64_t* values);

// Waits until every device has called it as often. One call goes after set-up
// that a peer's write must not precede. A semaphore that passes between kernels
// is loaded into the arena before a first call, and stored after a second.
Status smalti_device_barrier(Context* context);

// Waits until each other member is here too, is blocked or has ended. Unlike
// smalti_device_barrier it cannot deadlock, so a device need not call it at
// all.
Status smalti_lockstep(Context* context);

// Makes `cell`, in the zeroed part of the arena, the barrier semaphore
// `collective_id` of this device's `core`: it gains what earlier calls left,
// and what it holds when this call succeeds is kept. Binding again is harmless.
void smalti_bind_barrier(Context* context, int64_t* cell, int64_t collective_id,
                         int64_t core);

}  // extern "C"

// The addresses of the functions above and of sanitizer/probes.h, by name.
std::map<std::string, uintptr_t> AbiSymbols();

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_ABI_H_
