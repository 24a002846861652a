// Runs kernels on the host. It reads buffers and launches from stdin, and writes the buffers back:
//
//   count, then for each buffer: size, bytes
//   count, then for each launch: kernel, grid[3], block[3], shared bytes, count, (is buffer, word)...
//
// This file is compiled without sanitizers, which then see only what the kernels themselves do.
#include "emulator.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

extern "C" {
extern char __start_emulator_shared[] __attribute__((weak));
extern char __stop_emulator_shared[] __attribute__((weak));
// The sanitizers' interfaces for fibers. Each is null unless its sanitizer is linked.
#define WEAK __attribute__((weak))
WEAK void *__tsan_get_current_fiber(), *__tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void* fiber, unsigned flags);
WEAK void __tsan_acquire(void* address), __tsan_release(void* address);
WEAK void __sanitizer_start_switch_fiber(void** saved, const void* bottom, size_t size);
WEAK void __sanitizer_finish_switch_fiber(void* saved, const void** bottom, size_t* size);
}

EmulatorIndex blockIdx, threadIdx;

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, MOST_FETCHES = 1024;
constexpr size_t STACK_BYTES = 1 << 20;
constexpr unsigned WITHOUT_ORDERING = 1;  // a switch that tells ThreadSanitizer nothing

enum State { READY, AT_BARRIER, AT_WARP, DONE };

struct Fetch { void* to; const void* from; int size; };

struct Thread {
  ucontext_t context;
  char* stack;
  void* sanitizer_fiber;
  EmulatorIndex index;
  State state;
  int line;
  unsigned words[6];  // what it offers the other lanes of its warp
  Fetch fetches[MOST_FETCHES];
  int fetch_count;
};

Thread threads[MOST_THREADS], scheduler, *current = &scheduler;
int thread_count;
size_t scheduler_stack_bytes;
void (*kernel)(void* const*);
void** arguments;
char* dynamic_memory;
// ThreadSanitizer orders what comes before a release of one of these before what follows an acquire.
char arrivals[2], generation;

[[noreturn]] void stop(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  fprintf(stderr, ", in block (%u, %u, %u)\n", blockIdx.x, blockIdx.y, blockIdx.z);
  _exit(1);
}

void arrived(void* saved) {
  if (!__sanitizer_finish_switch_fiber) return;
  const bool is_first = !scheduler.stack;
  __sanitizer_finish_switch_fiber(saved, is_first ? (const void**)&scheduler.stack : nullptr,
                                  is_first ? &scheduler_stack_bytes : nullptr);
}

void switch_to(Thread* next) {
  Thread* self = current;
  void* saved = nullptr;
  current = next, threadIdx = next->index;
  if (__sanitizer_start_switch_fiber)
    __sanitizer_start_switch_fiber(&saved, next->stack,
                                   next == &scheduler ? scheduler_stack_bytes : STACK_BYTES);
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(next->sanitizer_fiber, WITHOUT_ORDERING);
  swapcontext(&self->context, &next->context);
  arrived(saved);
}

void release(void* point) { if (__tsan_release) __tsan_release(point); }
void acquire(void* point) { if (__tsan_acquire) __tsan_acquire(point); }

void wait(State state) {
  current->state = state;
  switch_to(&scheduler);
}

// Blocks follow one another, since they use the same shared memory here.
char block_start, block_end;

void thread_main() {
  arrived(nullptr);
  for (;;) {
    acquire(&block_start);
    kernel(arguments);
    release(&block_end);
    wait(DONE);
  }
}

void prepare(Thread& thread) {
  thread.state = READY, thread.fetch_count = 0;
  if (thread.stack) return;
  thread.stack = (char*)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (thread.stack == MAP_FAILED) stop("there is no memory for a thread's stack");
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack, 0, STACK_BYTES};
  makecontext(&thread.context, thread_main, 0);
  if (__tsan_create_fiber) thread.sanitizer_fiber = __tsan_create_fiber(0);
}

// Each warp runs as far as it can before the next starts, which shows up a missing barrier.
void run_warp(Thread* lanes, int count) {
  for (;;) {
    int waiting = 0;
    for (int n = 0; n < count; n++) {
      if (lanes[n].state == READY) switch_to(&lanes[n]);
      waiting += lanes[n].state == AT_WARP;
    }
    if (!waiting) return;
    if (waiting < WARP) stop("only %d lanes of a warp reach a shuffle or an mma", waiting);
    for (int n = 0; n < count; n++) lanes[n].state = READY;
  }
}

void run_block() {
  for (int n = 0; n < thread_count; n++) prepare(threads[n]);
  release(&block_start);
  for (;;) {
    for (int n = 0; n < thread_count; n += WARP)
      run_warp(threads + n, thread_count - n < WARP ? thread_count - n : WARP);
    int waiting = 0, line = 0;
    for (int n = 0; n < thread_count; n++)
      if (threads[n].state == AT_BARRIER && (!line || threads[n].line == line))
        line = threads[n].line, waiting++;
    if (!waiting) break;
    if (waiting < thread_count)
      stop("only %d of %d threads reach the barrier on line %d", waiting, thread_count, line);
    generation ^= 1;
    for (int n = 0; n < thread_count; n++) threads[n].state = READY;
  }
  acquire(&block_end);
}

// All ones is NaN to every float.
void poison(volatile char* from, volatile char* to) { while (from < to) *from++ = -1; }

void run_launch(const long long* grid, const long long* block, size_t shared_bytes) {
  thread_count = block[0] * block[1] * block[2];
  for (unsigned n = 0; n < (unsigned)thread_count; n++)
    threads[n].index = {n % (unsigned)block[0], unsigned(n / block[0] % block[1]),
                        unsigned(n / block[0] / block[1])};
  dynamic_memory = (char*)malloc(shared_bytes);
  for (blockIdx.z = 0; blockIdx.z < grid[2]; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid[1]; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < grid[0]; blockIdx.x++) {
        poison(__start_emulator_shared, __stop_emulator_shared);
        poison(dynamic_memory, dynamic_memory + shared_bytes);
        run_block();
      }
  free(dynamic_memory);
}

Thread* own_warp() { return threads + (current - threads) / WARP * WARP; }

int byte_at(unsigned word, int position, bool is_signed) {
  const unsigned char bits = word >> 8 * position;
  return is_signed ? (signed char)bits : bits;
}

float half_at(unsigned word, int position, bool brain) {
  const unsigned short bits = word >> 16 * position;
  union { unsigned word; float value; } wide = {(unsigned)bits << 16};
  return brain ? wide.value : tw::hardware::from_float16(bits);
}

long long read_word() {
  long long word;
  if (fread(&word, sizeof word, 1, stdin) != 1) stop("the input ends early");
  return word;
}

}  // namespace

void atomicMax(int* place, int value) { if (value > *place) *place = value; }

void emulator::barrier(int line) {
  char* point = &arrivals[(int)generation];
  current->line = line;
  release(point);
  wait(AT_BARRIER);
  acquire(point);
}

void emulator::check_aligned(const void* address, int size) {
  if ((size_t)address % size) stop("an access of %d bytes is misaligned", size);
}

namespace tw::hardware {

union Float16 { unsigned short bits; _Float16 value; };
float from_float16(unsigned short bits) { return Float16{bits}.value; }
unsigned short to_float16(float x) {
  Float16 half;
  half.value = (_Float16)x;
  return half.bits;
}

// The first wait lets every lane offer its words, and the second lets every lane read them.
unsigned shuffle(unsigned word, int distance) {
  current->words[0] = word;
  wait(AT_WARP);
  const unsigned theirs = own_warp()[(current - threads) % WARP ^ distance].words[0];
  wait(AT_WARP);
  return theirs;
}

int dot(bool signed_a, bool signed_b, unsigned a, unsigned b, int c) {
  unsigned total = c;
  for (int n = 0; n < 4; n++) total += byte_at(a, n, signed_a) * byte_at(b, n, signed_b);
  return total;
}

// From the fragment layouts of mma.m16n8k16 and mma.m16n8k32 in the PTX manual. Counted in words,
// they are the same. `add` takes a word of each operand into a sum.
template <class Sum, class Add>
void multiply(Sum* c, const unsigned* a, const unsigned* b, Add add) {
  for (int n = 0; n < 6; n++) current->words[n] = n < 4 ? a[n] : b[n - 4];
  wait(AT_WARP);
  const int lane = (current - threads) % WARP;
  for (int held = 0; held < 4; held++) {
    const int row = lane / 4 + held / 2 * 8, column = lane % 4 * 2 + held % 2;
    for (int k = 0; k < 8; k++) {
      const unsigned left = own_warp()[row % 8 * 4 + k % 4].words[row / 8 + k / 4 * 2];
      const unsigned right = own_warp()[column * 4 + k % 4].words[4 + k / 4];
      c[held] = add(left, right, c[held]);
    }
  }
  wait(AT_WARP);
}

void mma(bool brain, float* c, const unsigned* a, const unsigned* b) {
  multiply(c, a, b, [=](unsigned left, unsigned right, float sum) {
    for (int n = 0; n < 2; n++) sum += half_at(left, n, brain) * half_at(right, n, brain);
    return sum;
  });
}

void mma(bool signed_a, bool signed_b, int* c, const unsigned* a, const unsigned* b) {
  multiply(c, a, b, [=](unsigned left, unsigned right, int sum) {
    return dot(signed_a, signed_b, left, right, sum);
  });
}

// The sanitizers watch memcpy wherever it is called.
void* (*volatile watched_copy)(void*, const void*, size_t) = memcpy;

// From the description of ldmatrix in the PTX manual.
void load_matrices(int count, bool transposed, unsigned* words, const void* row) {
  const int lane = (current - threads) % WARP;
  emulator::check_aligned(row, 16);
  if (lane < 8 * count) watched_copy(current->words, row, 16);
  wait(AT_WARP);
  for (int n = 0; n < count; n++) {
    const Thread* rows = own_warp() + 8 * n;
    const auto at = [&](int k) { return rows[k].words[lane / 8] >> lane / 4 % 2 * 16 & 0xFFFF; };
    words[n] = transposed ? at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16
                          : rows[lane / 4].words[lane % 4];
  }
  wait(AT_WARP);
}

// Until it is finished, a fetch leaves poison.
void fetch(void* to, const void* from, int size) {
  static const long long ones[] = {-1, -1};
  emulator::check_aligned(to, size);
  emulator::check_aligned(from, size);
  if (current->fetch_count == MOST_FETCHES) finish_fetches();
  watched_copy(to, ones, size);
  current->fetches[current->fetch_count++] = {to, from, size};
}

void finish_fetches() {
  for (Fetch* x = current->fetches; x < current->fetches + current->fetch_count; x++)
    watched_copy(x->to, x->from, x->size);
  current->fetch_count = 0;
}

char* dynamic_shared() { return dynamic_memory; }

}  // namespace tw::hardware

int main() {
  if (__tsan_get_current_fiber) scheduler.sanitizer_fiber = __tsan_get_current_fiber();
  const long long count = read_word();
  struct Buffer { size_t size; void* bytes; }* buffers = (Buffer*)calloc(count, sizeof(Buffer));
  for (Buffer* buffer = buffers; buffer < buffers + count; buffer++) {
    buffer->bytes = malloc(buffer->size = read_word());
    if (fread(buffer->bytes, 1, buffer->size, stdin) != buffer->size) stop("the input ends early");
  }
  for (long long launches = read_word(); launches; launches--) {
    long long header[9];
    for (long long& word : header) word = read_word();
    kernel = emulator::kernels[header[0]];
    arguments = (void**)calloc(header[8], sizeof(void*));
    for (int n = 0; n < header[8]; n++) {
      const bool is_buffer = read_word();
      arguments[n] = is_buffer ? buffers[read_word()].bytes : (void*)read_word();
    }
    run_launch(header + 1, header + 4, header[7]);
    free(arguments);
  }
  for (Buffer* buffer = buffers; buffer < buffers + count; buffer++)
    fwrite(buffer->bytes, 1, buffer->size, stdout);
  fflush(stdout);
  _exit(0);
}
