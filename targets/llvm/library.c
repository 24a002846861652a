/* Calls the kernels of an exported library, from the tables that follow this text. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#ifdef __x86_64__
#include <cpuid.h>
static int tw_cpu_has(unsigned leaf, unsigned subleaf, int word, unsigned bits) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3);
  return (words[word] & bits) == bits;
}
#else
#include <sys/auxv.h>
static int tw_cpu_has(unsigned long word, unsigned long bits) {
  return (getauxval(word) & bits) == bits;
}
#endif

typedef int tw_Function(void *const *buffers, const int64_t *sizes, void *workspace);

/* In a region, `start` and `stop` are positions among the numbers. Elsewhere `start` is bytes. */
typedef struct {
  enum { TW_REGION, TW_CONSTANT, TW_PRECOMPUTED } base;
  int region;
  int64_t start, stop;
} tw_Place;

typedef struct {
  tw_Function *run, *prepare;
  int others; /* how many of the next calls its step may make instead */
  int first_failure, place_count, size_count;
  const tw_Range *ranges;
  const tw_Place *places; /* and then the workspace */
  const int *sizes;       /* the position of each among the library's */
} tw_Call;

extern const tw_Call *const tw_versions[TW_VERSIONS]; /* each ends with an empty call */
extern const char tw_constants[];
void tilewright_reset_pool(void);

enum { TW_CACHE_LINE = 64, TW_SLOT_ALIGNMENT = 256, TW_HUGE_PAGE = 2 << 20 };

static char *tw_precomputed;
static int64_t *tw_spare; /* the last call's arena, which starts with its size */

static void *tw_allocate(int64_t bytes) {
  bytes = (bytes / TW_HUGE_PAGE + 1) * TW_HUGE_PAGE;
  void *memory = aligned_alloc(TW_HUGE_PAGE, bytes);
  if (memory) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

static int tw_run(const tw_Call *call, tw_Function *function, char *const *regions,
                  const int64_t *sizes, const int64_t *numbers) {
  void *buffers[call->place_count + 1];
  int64_t own_sizes[call->size_count + 1];
  for (int n = 0; n <= call->place_count; n++) {
    const tw_Place place = call->places[n];
    char *const bases[] = {regions[place.region], (char *)tw_constants, tw_precomputed};
    buffers[n] = bases[place.base] + (place.base == TW_REGION ? numbers[place.start] : place.start);
  }
  for (int n = 0; n < call->size_count; n++) own_sizes[n] = sizes[call->sizes[n]];
  const int status = function(buffers, own_sizes, buffers[call->place_count]);
  return status ? status + call->first_failure : 0;
}

/* Computes what follows from the constants alone. That reads no argument and no size. */
static int tw_prepare(void) {
  const int64_t sizes[TW_SIZES + 1] = {0}, numbers[TW_NUMBER_COUNT] = {0};
  char *regions[TW_REGIONS], *scratch = tw_allocate(TW_PREPARE_BYTES);
  for (int n = 0; n < TW_REGIONS; n++) regions[n] = scratch;
  if (!tw_precomputed) tw_precomputed = tw_allocate(TW_PRECOMPUTED_BYTES);
  int status = scratch && tw_precomputed ? 0 : TW_OUT_OF_MEMORY;
  for (int version = 0; version < TW_VERSIONS; version++)
    for (const tw_Call *call = tw_versions[version]; call->run && !status; call++)
      if (call->prepare) status = tw_run(call, call->prepare, regions, sizes, numbers);
  free(scratch);
  return status;
}

static pthread_mutex_t tw_starting = PTHREAD_MUTEX_INITIALIZER;
static int tw_has_pool;

/* The child has no workers, nor the thread that may have been in the first call. */
static void tw_after_fork(void) {
  pthread_mutex_init(&tw_starting, NULL);
  if (tw_has_pool) tilewright_reset_pool();
}

__attribute__((constructor)) static void tw_load(void) {
  pthread_atfork(NULL, NULL, tw_after_fork);
}

/* The first call does this, or the next if that failed. */
static int tw_start(void) {
  static int is_ready;
  if (__atomic_load_n(&is_ready, __ATOMIC_ACQUIRE)) return 0;
  if (!TW_CPU_IS_ABLE) return TW_OTHER_CPU;
  pthread_mutex_lock(&tw_starting);
  if (!tw_has_pool) tilewright_reset_pool();
  tw_has_pool = 1;
  const int status = is_ready ? 0 : tw_prepare();
  __atomic_store_n(&is_ready, !status, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&tw_starting);
  return status;
}

/* Of the calls of one step, the one that was scheduled nearest to the sizes. */
static const tw_Call *tw_chosen(const tw_Call *step, const int64_t *sizes) {
  const tw_Call *nearest = step;
  for (const tw_Call *call = step + 1; call <= step + step->others; call++)
    if (tw_distance(call->ranges, sizes) < tw_distance(nearest->ranges, sizes)) nearest = call;
  return nearest;
}

/* Gives each slot its start in the arena. The entry after the last is the arena's length. */
static void tw_lay_out(const tw_Call *step, const int64_t *sizes, const int64_t *numbers,
                       int64_t *starts) {
  int64_t lengths[TW_REGIONS] = {0};
  for (; step->run; step += 1 + step->others) {
    const tw_Call *call = tw_chosen(step, sizes);
    for (const tw_Place *x = call->places; x <= call->places + call->place_count; x++)
      if (x->base == TW_REGION) lengths[x->region] = tw_max(lengths[x->region], numbers[x->stop]);
  }
  for (int n = TW_ARGUMENTS; n < TW_REGIONS; n++)
    starts[n + 1] = starts[n] + lengths[n] + tw_remainder(-lengths[n], TW_SLOT_ALIGNMENT);
}

static int tw_call(void *const *arguments, const int64_t *sizes) {
  const int version = tw_check(arguments, sizes);
  int status = version < 0 ? version : tw_start();
  if (status) return status;
  const int64_t numbers[] = TW_NUMBERS;
  int64_t starts[TW_REGIONS + 1] = {0};
  tw_lay_out(tw_versions[version], sizes, numbers, starts);
  const int64_t bytes = starts[TW_REGIONS] + TW_CACHE_LINE;
  int64_t *block = __atomic_exchange_n(&tw_spare, NULL, __ATOMIC_ACQ_REL);
  if (!block || *block < bytes) {
    free(block);
    if (!(block = tw_allocate(bytes))) return TW_OUT_OF_MEMORY;
    *block = bytes;
  }
  char *regions[TW_REGIONS];
  for (int n = 0; n < TW_REGIONS; n++)
    regions[n] = n < TW_ARGUMENTS ? arguments[n] : (char *)block + TW_CACHE_LINE + starts[n];
  for (const tw_Call *step = tw_versions[version]; step->run && !status; step += 1 + step->others) {
    const tw_Call *call = tw_chosen(step, sizes);
    status = tw_run(call, call->run, regions, sizes, numbers);
  }
  free(__atomic_exchange_n(&tw_spare, block, __ATOMIC_ACQ_REL));
  return status;
}
