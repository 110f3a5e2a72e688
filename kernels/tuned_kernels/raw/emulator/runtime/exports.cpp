// The library that runs a user's kernel on one CPU thread: what Python calls, what the kernel
// calls, and the hooks that the compiler's sanitizers call. Their own runtimes are not linked.
#include <assert.h>
#include <printf.h>

#include "absent_lanes.h"
#include "floats.h"

using namespace emulator;

#define CALLER __builtin_return_address(0)
#define HERE site_of(CALLER)

#pragma GCC visibility push(default)
extern "C" {

// What Python calls.

char* emulator_add_buffer(const char* name, char* address, unsigned long bytes,
                          unsigned long item_bytes, bool is_copied, unsigned long phase) {
  return add_global(name, address, bytes, item_bytes, is_copied, phase);
}

// What the launch has read of a buffer, and then what it has written.
const Touched* emulator_touched(unsigned number) { return &global_buffers[number].read; }

void emulator_start(const Configuration* configuration) { start_launch(*configuration); }

bool emulator_run() { return _setjmp(abandon) ? false : run_for_a_while() || run_again(); }

const Report* emulator_report() { return &report; }

const char* emulator_printed() { return printed.c_str(); }

void emulator_end(bool keep_writes) { end_launch(keep_writes), forget_absent_lanes(); }

// What a kernel calls.

Votes emulator_barrier(bool vote) {
  thread->mask = vote;
  suspend(State::at_barrier, HERE);
  return block->votes;
}

void emulator_grid_barrier() {
  if (!launch.is_cooperative) {
    fail_here(Fault::trap, HERE, "waits for the grid, which needs enable_cooperative_groups=True");
  }
  suspend(State::at_grid_barrier, HERE);
}

unsigned emulator_gather(Collective kind, unsigned mask, const void* own, unsigned bytes,
                         void* all) {
  if (!(mask >> thread->lane() & 1)) {
    fail(Fault::deadlock, HERE, 0, "divergent warp: %s is not in the mask %#x that it gives",
         name_of(thread->index).chars, mask);
  }
  thread->collective = kind;
  thread->mask = mask, thread->bytes = bytes;
  thread->own = own, thread->all = all;
  suspend(State::at_collective, HERE);
  return thread->mask;
}

void emulator_took_absent_lane(unsigned lane) { note_absent_lane(lane, HERE); }

unsigned emulator_active_lanes() {
  suspend(State::at_activemask, HERE);
  return thread->mask;
}

void emulator_returning() {
  if (thread) thread->is_returning = true;
}

void emulator_fence() { has_fenced = true; }

void emulator_atomic_read(Atomic kind, void* address, void* old, unsigned bytes) {
  if (is_on_stack(address)) fail_here(Fault::memory, HERE, "applies an atomic to a local variable");
  require_alignment(static_cast<char*>(address), bytes, HERE);
  const Use use = kind == Atomic::update     ? Use::atomic_update
                  : kind == Atomic::exchange ? Use::atomic_exchange
                                             : Use::compare_and_swap;
  check(address, bytes, use, CALLER);
  thread->has_used_atomics |= kind != Atomic::update;  // It may hold a lock.
  memcpy(old, address, bytes);
}

void emulator_atomic_write(void* address, const void* value, unsigned bytes) {
  if (!memcmp(address, value, bytes)) return poll(CALLER);
  memcpy(address, value, bytes);
  turns_without_progress = 0;
}

void* emulator_static_shared(const char* name, unsigned long bytes, Padding padding) {
  const SharedBuffer buffer = {{shared_name(name), reserve_shared(bytes, NEAR), bytes, NEAR},
                               padding};
  return static_buffers.emplace_back(buffer).begin;
}

void* emulator_dynamic_shared() { return dynamic_memory(); }

void emulator_require_alignment(const void* address, unsigned long bytes) {
  require_alignment(static_cast<const char*>(address), bytes, HERE);
}

void emulator_launch_bounds(unsigned most_threads, unsigned, unsigned) {
  if (volume(launch.threads) <= most_threads) return;
  fail(Fault::too_large, HERE, 0, "block has %lu threads, and its __launch_bounds__ allow %u",
       volume(launch.threads), most_threads);
}

void emulator_fail(const char* what) { fail_here(Fault::trap, HERE, what); }

void emulator_refuse(const char* what) { fail_here(Fault::not_emulated, HERE, what); }

unsigned emulator_narrow(double value, int exponent_bits, int fraction_bits, char mode) {
  return narrow(value, exponent_bits, fraction_bits, mode);
}

float emulator_widen(unsigned bits, int exponent_bits, int fraction_bits) {
  return widen(bits, exponent_bits, fraction_bits);
}

// The functions of the C library that CUDA has too. The linker sends a kernel's calls here.

// The strings that printf would read.
static void check_strings(const char* format, va_list arguments, const void* caller) {
  int types[32];
  const unsigned long count = std::min(parse_printf_format(format, 32, types), 32ul);
  for (unsigned long n = 0; n < count; ++n) {
    if ((types[n] & ~PA_FLAG_MASK) == PA_DOUBLE) {
      va_arg(arguments, double);
    } else if (const char* text = va_arg(arguments, const char*); text && types[n] == PA_STRING) {
      check(text, 1, Use::read, caller);
    }
  }
}

int __wrap_printf(const char* format, ...) {
  constexpr unsigned long MOST_PRINTED_BYTES = 8 << 20;  // A GPU drops what its buffer cannot hold.
  char line[4096];
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  check_strings(format, again, CALLER);
  va_end(again);
  const int length =
      thread ? vsnprintf(line, sizeof line, format, arguments) : vprintf(format, arguments);
  va_end(arguments);
  if (thread && length > 0 && printed.size() < MOST_PRINTED_BYTES) printed += line;
  return length;
}

void __wrap___assert_fail(const char* condition, const char* file, unsigned line,
                          const char* function) {
  if (!thread) __assert_fail(condition, file, line, function);
  fail(Fault::trap, HERE, 0, "%s fails the assertion %s", name_of(thread->index).chars, condition);
}

void* __wrap_malloc(unsigned long bytes) {
  if (thread) fail_here(Fault::not_emulated, HERE, "calls malloc");
  return malloc(bytes);
}

void* __wrap_memcpy(void* to, const void* from, unsigned long bytes) {
  check(from, bytes, Use::read, CALLER);
  check(to, bytes, Use::write, CALLER);
  return memmove(to, from, bytes);
}

void* __wrap_memset(void* to, int value, unsigned long bytes) {
  check(to, bytes, Use::write, CALLER);
  return memset(to, value, bytes);
}

// A launch keeps only the stores that it saw, and the C library's own are not instrumented. Its
// fmax and fmin take either of two zeros, where a GPU puts +0 above -0.
#define MATH_FUNCTIONS(T, SUFFIX)                                                               \
  T __wrap_modf##SUFFIX(T x, T* whole) {                                                        \
    return check(whole, sizeof *whole, Use::write, CALLER), modf(x, whole);                     \
  }                                                                                             \
  T __wrap_frexp##SUFFIX(T x, int* exponent) {                                                  \
    return check(exponent, sizeof *exponent, Use::write, CALLER), frexp(x, exponent);           \
  }                                                                                             \
  T __wrap_remquo##SUFFIX(T x, T y, int* quotient) {                                            \
    return check(quotient, sizeof *quotient, Use::write, CALLER), remquo(x, y, quotient);       \
  }                                                                                             \
  T __wrap_fmax##SUFFIX(T a, T b) { return a != a || a < b || (a == b && signbit(a)) ? b : a; } \
  T __wrap_fmin##SUFFIX(T a, T b) { return a != a || a > b || (a == b && signbit(b)) ? b : a; }
MATH_FUNCTIONS(float, f)
MATH_FUNCTIONS(double, )

// -fsanitize=thread calls these before each access.

#define HOOKS(KIND, BYTES)                                                                     \
  void __tsan_##KIND##read##BYTES(void* address) { check(address, BYTES, Use::read, CALLER); } \
  void __tsan_##KIND##write##BYTES(void* address) { check(address, BYTES, Use::write, CALLER); }
#define HOOKS_OF_SIZE(BYTES)                                                                      \
  HOOKS(, BYTES)                                                                                  \
  HOOKS(unaligned_, BYTES)                                                                        \
  void __tsan_volatile_write##BYTES(void* address) { check(address, BYTES, Use::write, CALLER); } \
  void __tsan_volatile_read##BYTES(void* address) {                                               \
    if (!is_on_stack(address)) poll(CALLER);                                                      \
    check(address, BYTES, Use::read, CALLER);                                                     \
  }
HOOKS_OF_SIZE(1)
HOOKS_OF_SIZE(2)
HOOKS_OF_SIZE(4)
HOOKS_OF_SIZE(8)
HOOKS_OF_SIZE(16)

void __tsan_read_range(void* address, unsigned long bytes) {
  check(address, bytes, Use::read, CALLER);
}

void __tsan_write_range(void* address, unsigned long bytes) {
  check(address, bytes, Use::write, CALLER);
}

void __tsan_func_entry(void*) {
  const char* frame = static_cast<char*>(__builtin_frame_address(0));
  if (is_on_stack(frame) && frame < running_stack + STACK_BYTES - LOCAL_BYTES) {
    fail_here(Fault::memory, HERE, "overflows its stack, by recursion or large local arrays");
  }
}

// An extension's host code counts references with these.
#define ATOMIC_UPDATE(BITS, T, NAME, BUILTIN)           \
  T __tsan_atomic##BITS##_##NAME(T* at, T value, int) { \
    return BUILTIN(at, value, __ATOMIC_SEQ_CST);        \
  }
#define ATOMIC_SWAP(BITS, T, STRENGTH)                                                            \
  bool __tsan_atomic##BITS##_compare_exchange_##STRENGTH(T* at, T* expected, T value, int, int) { \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST,              \
                                       __ATOMIC_SEQ_CST);                                         \
  }
#define ATOMICS(BITS, T)                                                                     \
  T __tsan_atomic##BITS##_load(T* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); } \
  ATOMIC_UPDATE(BITS, T, store, __atomic_exchange_n)                                         \
  ATOMIC_UPDATE(BITS, T, exchange, __atomic_exchange_n)                                      \
  ATOMIC_UPDATE(BITS, T, fetch_add, __atomic_fetch_add)                                      \
  ATOMIC_UPDATE(BITS, T, fetch_sub, __atomic_fetch_sub)                                      \
  ATOMIC_UPDATE(BITS, T, fetch_and, __atomic_fetch_and)                                      \
  ATOMIC_UPDATE(BITS, T, fetch_or, __atomic_fetch_or)                                        \
  ATOMIC_SWAP(BITS, T, strong)                                                               \
  ATOMIC_SWAP(BITS, T, weak)
ATOMICS(8, char)
ATOMICS(32, int)
ATOMICS(64, long)

void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_func_exit() {}
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}

// -fsanitize=undefined calls these, in an extension's host code too, where no thread is running.
// The structs start as the compiler's own do.

struct Location {
  const char* file;
  unsigned line, column;
};

struct Type {
  unsigned short kind, info;  // For an integer, info is twice log2 of its bits, plus 1 if signed.
  char name[1];
};

struct Mismatch {
  Location location;
  const Type* type;
  unsigned char log_alignment;
};

struct Subscript {
  Location location;
  const Type *array, *index;
};

void __ubsan_handle_type_mismatch_v1(const Mismatch* mismatch, const char* address) {
  if (!thread) return;
  if (mismatch->log_alignment)
    return require_alignment(address, 1ul << mismatch->log_alignment, HERE);
  fail_here(Fault::memory, HERE,
            "goes out of bounds of a local or __device__ array, through a pointer");
}

void __ubsan_handle_out_of_bounds(const Subscript* subscript, unsigned long value) {
  if (!thread) return;
  const int spare_bits = 64 - std::min(64, 1 << (subscript->index->info >> 1));
  const long index = subscript->index->info & 1 ? long(value << spare_bits) >> spare_bits : value;
  // `faults.py` puts the array's name in place of the column.
  fail(Fault::memory, HERE, 0, "out of bounds: %s uses index %ld of <column %u>, of type %s",
       name_of(thread->index).chars, index, subscript->location.column, subscript->array->name);
}

void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  if (!thread) return;
  fail_here(Fault::trap, HERE, "divides an integer by zero, or the least one by -1");
}

void __ubsan_handle_missing_return(void*) {
  if (!thread) abort();
  fail_here(Fault::trap, HERE, "leaves a function without the value that it must return");
}

void __ubsan_handle_builtin_unreachable(void*) {
  if (!thread) abort();
  fail_here(Fault::trap, HERE, "reaches __builtin_unreachable()");
}

// C++ leaves these two undefined, and the CPU's result is not the GPU's.

void __ubsan_handle_float_cast_overflow(void*, void*) {
  if (!thread) return;
  fail_here(Fault::not_emulated, HERE,
            "casts a NaN, or a float that is out of range, to an integer. Clamp it first, or use "
            "an intrinsic such as __float2int_rz, which saturates");
}

void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) {
  if (!thread) return;
  fail_here(Fault::not_emulated, HERE, "shifts an integer by its whole width or more");
}
}
#pragma GCC visibility pop
