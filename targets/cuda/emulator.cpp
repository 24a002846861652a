// Runs kernels on the host. It reads buffers and launches from stdin, and writes the buffers back:
//
//   count, then for each buffer: size, bytes
//   count, then for each launch: kernel, grid[3], block[3], shared bytes, count, (is buffer, word)...
//
// Given a budget of events as its argument, it counts instead. A buffer whose size is negated then
// comes without bytes, and is zeros. For each launch it writes the share of the blocks that it has
// run, and their `Counts`.
//
// This file is compiled without sanitizers, which then see only what the kernels themselves do.
#include "emulator.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
WEAK void __sanitizer_symbolize_pc(void* site, const char* format, char* text, size_t room);
}

#include "emulator_memory.h"

#include "emulator_counters.h"
#include "emulator_races.h"

EmulatorIndex blockIdx, threadIdx;

namespace {

constexpr int MOST_FETCHES = 1024;
constexpr size_t STACK_BYTES = 1 << 20;
constexpr unsigned WITHOUT_ORDERING = 1;  // a switch that tells ThreadSanitizer nothing

enum State { READY, AT_BARRIER, AT_WARP, DONE };

struct Fetch { void* to; const void* from; int size, group; };

struct Thread {
  ucontext_t context;
  char* stack;
  void* sanitizer_fiber;
  EmulatorIndex index;
  State state;
  int line;
  unsigned words[6];  // what it offers the other lanes of its warp
  Fetch fetches[MOST_FETCHES];
  int fetch_count, groups;
  const void* latest_site;
  bool is_active;  // whether it has touched global or shared memory
};

Thread threads[MOST_THREADS], scheduler, *current = &scheduler;
int thread_count;
size_t scheduler_stack_bytes;
void (*kernel)(void* const*);
void** arguments;
long long budget;  // of events for each launch, if it is to be counted
// ThreadSanitizer orders what comes before a release of one of these before what follows an acquire.
char arrivals[2], generation;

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
  const bool is_between_blocks = thread.state == DONE;
  thread.state = READY, thread.fetch_count = thread.groups = 0;
  thread.latest_site = nullptr, thread.is_active = false;
  if (is_between_blocks) return;
  if (!thread.stack) thread.stack = (char*)zero_pages(STACK_BYTES);
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack, 0, STACK_BYTES};
  makecontext(&thread.context, thread_main, 0);
  if (__tsan_create_fiber) thread.sanitizer_fiber = __tsan_create_fiber(0);
}

// Each warp runs as far as it can before the next starts, which shows up a missing barrier.
void run_warp(Thread* lanes, int count) {
  for (;;) {
    int waiting = 0;
    unsigned paused = 0;  // until their traces have been replayed
    for (int n = 0; n < count; n++) {
      if (lanes[n].state == READY && counters::is_drained(n)) switch_to(&lanes[n]);
      waiting += lanes[n].state == AT_WARP;
      paused |= unsigned(lanes[n].state == READY) << n;
    }
    if (budget && counters::replay((lanes - threads) / WARP, paused)) continue;
    if (!waiting) return;
    if (waiting < WARP) stop("only %d lanes of a warp reach a shuffle or an mma", waiting);
    for (int n = 0; n < count; n++) lanes[n].state = READY;
  }
}

void run_block() {
  for (int n = 0; n < thread_count; n++) prepare(threads[n]);
  const long long earlier_events = counters::events;
  block_number++;
  if (budget) counters::start_block();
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
    generation ^= 1, counters::barriers_passed++;
    // A block that is too long for the budget is the last. Its first warp goes on for them all.
    if (budget && counters::events - earlier_events > budget && thread_count > WARP)
      counters::weight = double(thread_count) / WARP, thread_count = WARP;
    for (int n = 0; n < thread_count; n++) threads[n].state = READY;
  }
  acquire(&block_end);
}

// All ones is NaN to every float.
void poison(const Buffer& buffer) {
  for (volatile char* x = buffer.bytes; x < buffer.bytes + buffer.size; x++) *x = -1;
}

// Steps of about the golden ratio visit every block once, and any first few are spread evenly.
long long scattering_step(long long count) {
  for (long long step = count * 0.618 + 1;; step++) {
    long long a = step, b = count;
    while (b) a %= b, a ^= b, b ^= a, a ^= b;
    if (a == 1) return step;
  }
}

// The share of the blocks that have run.
double run_launch(const long long* grid, const long long* block, size_t shared_bytes) {
  thread_count = block[0] * block[1] * block[2];
  for (unsigned n = 0; n < (unsigned)thread_count; n++)
    threads[n].index = {n % (unsigned)block[0], unsigned(n / block[0] % block[1]),
                        unsigned(n / block[0] / block[1])};
  dynamic_shared_buffer = {(char*)malloc(shared_bytes), shared_bytes};
  counters::counts = {}, counters::weight = 1, counters::events = block_number = 0;
  const long long count = grid[0] * grid[1] * grid[2], step = budget ? scattering_step(count) : 1;
  long long done = 0;
  for (long long n = budget ? step % count : 0; done < count; n = (n + step) % count, done++) {
    if (budget && counters::events > budget) break;
    blockIdx = {unsigned(n % grid[0]), unsigned(n / grid[0] % grid[1]),
                unsigned(n / grid[0] / grid[1])};
    poison(static_shared_buffer), poison(dynamic_shared_buffer);
    run_block();
    counters::events += thread_count;  // so that even idle blocks use up the budget
  }
  free(dynamic_shared_buffer.bytes);
  drop_shadows();
  return double(done) / count;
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

// The sanitizers watch memcpy wherever it is called.
void* (*volatile watched_copy)(void*, const void*, size_t) = memcpy;

#define CALLER ((const char*)__builtin_return_address(0))

void record(const Access& event) {
  if (!counters::record((current - threads) % WARP, event)) wait(READY);
}

// Whatever reads or writes memory for a kernel reports it here, with a site of its own.
void observe(const void* site, const void* address, int size, Kind kind) {
  Buffer* buffer = budget || __tsan_acquire ? buffer_at(address) : nullptr;
  if (!buffer) return;
  const size_t offset = (const char*)address - buffer->bytes;
  const Access access = {site, buffer, offset, (unsigned char)size, kind};
  if (!budget) return races::check(access);
  if (!current->is_active) counters::counts.active_threads += counters::weight;
  current->is_active = true;
  record(access);
}

}  // namespace

// With -fsanitize=thread the compiler reports each plain load and store, and the linker sends the
// reports here first. ThreadSanitizer gets them next, unless the kernel is only being counted.
#define WATCH(name, size, kind)                                  \
  extern "C" WEAK void __real_##name##size(void* address);       \
  extern "C" void __wrap_##name##size(void* address) {           \
    observe(CALLER, address, size, kind);                        \
    if (__real_##name##size) return __real_##name##size(address); \
  }
#define WATCH_BOTH(size) WATCH(__tsan_read, size, LOAD) WATCH(__tsan_write, size, STORE)
WATCH_BOTH(1) WATCH_BOTH(2) WATCH_BOTH(4) WATCH_BOTH(8) WATCH_BOTH(16)

extern "C" void emulator_ignore() {}  // what the counters make of the other reports

// With -fsanitize-coverage=trace-pc it reports each basic block. A jump back ends an iteration.
extern "C" void __sanitizer_cov_trace_pc() {
  const void* before = current->latest_site;
  current->latest_site = CALLER;
  if (CALLER <= before) record({before});
}

void emulator::note_atomic(const void* address, int size, bool only_loads) {
  observe(CALLER, address, size, budget && only_loads ? LOAD : ATOMIC);
}

void emulator::copy_unseen(void* to, const void* from, int size) { memcpy(to, from, size); }

void emulator::copy(void* to, const void* from, int size) {
  observe(CALLER, from, size, LOAD), observe(CALLER + 1, to, size, STORE);
  watched_copy(to, from, size);
}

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

// From the description of ldmatrix in the PTX manual.
void load_matrices(int count, bool transposed, unsigned* words, const void* row) {
  const int lane = (current - threads) % WARP;
  emulator::check_aligned(row, 16);
  if (lane < 8 * count) observe(CALLER, row, 16, LOAD);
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
void fetch(void* to, const void* from, int size, bool reads) {
  static const long long ones[] = {-1, -1}, zeros[] = {0, 0};
  emulator::check_aligned(to, size);
  emulator::check_aligned(from, size);
  if (reads) observe(CALLER, from, size, LOAD); else from = zeros;
  observe(CALLER + 1, to, size, STORE);
  if (current->fetch_count == MOST_FETCHES) finish_fetches();
  watched_copy(to, ones, size);
  current->fetches[current->fetch_count++] = {to, from, size, current->groups};
}

void commit_fetches() { current->groups++; }

// From cp.async.wait_group in the PTX manual. Nothing arrives before it has to.
void finish_groups(int in_flight) {
  int left = 0;
  for (Fetch* x = current->fetches; x < current->fetches + current->fetch_count; x++)
    if (x->group < current->groups - in_flight) watched_copy(x->to, x->from, x->size);
    else current->fetches[left++] = *x;
  current->fetch_count = left;
}

void finish_fetches() { commit_fetches(), finish_groups(0); }

char* dynamic_shared() { return dynamic_shared_buffer.bytes; }

}  // namespace tw::hardware

int main(int word_count, char** words) {
  budget = word_count > 1 ? atoll(words[1]) : 0;
  static_shared_buffer = {__start_emulator_shared,
                          size_t(__stop_emulator_shared - __start_emulator_shared)};
  if (__tsan_get_current_fiber) scheduler.sanitizer_fiber = __tsan_get_current_fiber();
  const long long count = read_word();
  Buffer* buffers = (Buffer*)calloc(count, sizeof(Buffer));
  for (Buffer* buffer = buffers; buffer < buffers + count; buffer++) {
    const long long size = read_word();
    *buffer = {(char*)(size < 0 ? zero_pages(-size) : malloc(size)), (size_t)llabs(size)};
    if (size > 0 && fread(buffer->bytes, 1, size, stdin) != size) stop("the input ends early");
  }
  for (long long launches = read_word(); launches; launches--) {
    long long header[9];
    for (long long& word : header) word = read_word();
    kernel = emulator::kernels[header[0]];
    arguments = (void**)calloc(header[8], sizeof(void*));
    global_buffers = (Buffer*)calloc(header[8], sizeof(Buffer)), global_buffer_count = 0;
    for (int n = 0; n < header[8]; n++) {
      const bool is_buffer = read_word();
      const long long word = read_word();
      if (is_buffer) global_buffers[global_buffer_count++] = buffers[word];
      arguments[n] = is_buffer ? buffers[word].bytes : (void*)word;
    }
    const double share = run_launch(header + 1, header + 4, header[7]);
    if (budget) fwrite(&share, sizeof share, 1, stdout);
    if (budget) fwrite(&counters::counts, sizeof counters::counts, 1, stdout);
    free(arguments), free(global_buffers);
  }
  for (Buffer* buffer = buffers; buffer < buffers + count && !budget; buffer++)
    fwrite(buffer->bytes, 1, buffer->size, stdout);
  fflush(stdout);
  _exit(0);
}
