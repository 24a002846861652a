// Counts what a GPU's memory would be asked for. A part of emulator.cpp; counters.py has the words.
//
// A GPU runs the lanes of a warp in step, and one instruction of them all is a request. Here each
// lane runs by itself, and leaves a trace. The traces are then replayed in step:
//
//   for (k = 0; k < 2; k++) {            lane 0:        b, loop, a, b, loop
//     if (lane + k > 0) x += A[..];  a   lane 1:     a, b, loop, a, b, loop
//     x += B[..];                    b   requests:   1  2        2  2          lanes in each
//   }                             loop
//
// The lanes whose next event comes first in the code go on, and the others wait for them. The code
// is not optimized, so its order is that of the source, and lanes meet again as early as they can.
#pragma once

namespace counters {

constexpr int SECTOR_BYTES = 32, LINE_BYTES = 128, BANKS = 32, BANK_BYTES = 4;
constexpr int TRACE_LENGTH = 1024;
// A GPU's compiler keeps a value in a register where the source loads it again. So a load is not
// counted if it is one of the warp's latest, of which there are about as many as it has registers.
constexpr int REMEMBERED_LOADS = 64;

// In the order of the fields in counters.py.
struct Traffic { double requests, lines, sectors, used_bytes, distinct_sectors, distinct_bytes; };
struct Counts {
  Traffic loads, stores;
  double atomics, shared_requests, shared_wavefronts, bank_conflicts, active_threads, active_lanes;
} counts;

double weight;     // how many warps each stands for
long long events;  // of this launch

// An event with no buffer is the end of an iteration.
struct Trace { Access events[TRACE_LENGTH]; int next, end; } traces[WARP];

struct Registers { size_t loads[REMEMBERED_LOADS]; int oldest; } registers[MOST_THREADS / WARP];
size_t barriers_passed;

void start_block() {
  for (Registers& own : registers) own = {};
}

bool is_drained(int lane) { return traces[lane].next == traces[lane].end; }

// Whether there is room for another.
bool record(int lane, const Access& event) {
  Trace& trace = traces[lane];
  if (is_drained(lane)) trace.next = trace.end = 0;
  trace.events[trace.end++] = event, events++;
  return trace.end < TRACE_LENGTH;
}

// An access for each lane, or null.
typedef const Access* Request[WARP];

bool is_in_registers(const Request& request, const Access& first, Registers& own) {
  // Other threads may have changed shared memory before a barrier.
  size_t hash = (size_t)first.buffer + first.size + (first.is_shared() ? barriers_passed << 8 : 0);
  for (const Access* x : request)
    hash = (hash ^ hash >> 29) * 0x9E3779B97F4A7C15 + (x ? x->offset : -1);
  for (size_t& known : own.loads)
    if (known == hash) return first.kind == LOAD || (known = 0);
  if (first.kind == LOAD) own.loads[own.oldest++ % REMEMBERED_LOADS] = hash;
  return false;
}

// The position of a number in a short list, to which it is added if it is new.
int position(size_t number, size_t* list, int& length) {
  for (int n = length - 1; n >= 0; n--)
    if (list[n] == number) return n;
  list[length] = number;
  return length++;
}

// The bytes of a sector that the latest block to touch it has used.
struct Footprint { unsigned block, bytes; };

void count_global(const Request& request, const Access& first) {
  Traffic& traffic = first.kind == LOAD ? counts.loads : counts.stores;
  size_t sectors[WARP], lines[WARP];
  int used[WARP] = {}, sector_count = 0, line_count = 0;
  for (const Access* x : request) {
    if (!x) continue;
    position(x->offset / LINE_BYTES, lines, line_count);
    int& bytes = used[position(x->offset / SECTOR_BYTES, sectors, sector_count)];
    if (bytes < SECTOR_BYTES) bytes += x->size, traffic.used_bytes += weight * x->size;
    Footprint& seen = shadow_of<Footprint>(x->buffer)[x->offset / SECTOR_BYTES];
    if (seen.block != block_number) seen = {block_number, 0}, traffic.distinct_sectors += weight;
    const unsigned fresh = ((1u << x->size) - 1) << x->offset % SECTOR_BYTES & ~seen.bytes;
    seen.bytes |= fresh, traffic.distinct_bytes += weight * __builtin_popcount(fresh);
    if (x->kind == ATOMIC) counts.atomics += weight;
  }
  traffic.requests += weight;
  traffic.lines += weight * line_count, traffic.sectors += weight * sector_count;
}

// Shared memory serves 128 bytes at a time: a whole warp's words, or the vectors of a half or a
// quarter of it. Each such phase takes a wavefront for each different word of its busiest bank.
// Lanes that update one word atomically take turns too.
void count_shared(const Request& request, const Access& first) {
  const int words = (first.size + BANK_BYTES - 1) / BANK_BYTES, lanes = WARP / words;
  for (int phase = 0; phase < words; phase++) {
    size_t seen[WARP];
    int depths[BANKS] = {}, length = 0, deepest = 0;
    for (int lane = phase * lanes; lane < (phase + 1) * lanes; lane++) {
      if (!request[lane]) continue;
      // A vector is aligned, so its first word stands for the others.
      const size_t word = request[lane]->offset / BANK_BYTES, known = length;
      if (first.kind != ATOMIC && position(word, seen, length) < known) continue;
      if (++depths[word % BANKS] > deepest) deepest++;
    }
    if (deepest) counts.shared_wavefronts += weight * deepest;
    if (deepest) counts.bank_conflicts += weight * (deepest - 1);
  }
  counts.shared_requests += weight;
}

// Whether it has stopped for one of the lanes that are `running` to make more events.
bool replay(int warp, unsigned running) {
  for (;;) {
    const Access* first = nullptr;
    for (int lane = 0; lane < WARP; lane++) {
      const Access* next = traces[lane].events + traces[lane].next;
      if (is_drained(lane) && running >> lane & 1) return true;
      if (!is_drained(lane) && (!first || next->site < first->site)) first = next;
    }
    if (!first) return false;
    Request request = {};
    int active = 0;
    for (int lane = 0; lane < WARP; lane++)
      if (Trace& x = traces[lane]; !is_drained(lane) && x.events[x.next].site == first->site)
        request[lane] = x.events + x.next++, active++;
    if (!first->buffer || is_in_registers(request, *first, registers[warp])) continue;
    (first->is_shared() ? count_shared : count_global)(request, *first);
    counts.active_lanes += weight * active;
  }
}

}  // namespace counters
