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

/* `at` is the position of an argument, or else an offset in bytes. */
typedef struct {
  enum { TW_ARGUMENT, TW_ARENA, TW_CONSTANT, TW_PRECOMPUTED } base;
  int64_t at;
} tw_Place;

typedef struct {
  tw_Function *run, *prepare;
  int64_t workspace; /* its offset in the arena */
  int first_failure, place_count, size_count;
  const tw_Place *places;
  const int *sizes; /* the position of each among the library's */
} tw_Call;

extern const tw_Call *const tw_versions[TW_VERSIONS]; /* each ends with an empty call */
extern const char tw_constants[];
void tilewright_reset_pool(void);

enum { TW_CACHE_LINE = 64, TW_HUGE_PAGE = 2 << 20 };

static char *tw_precomputed;
static int64_t *tw_spare; /* the last call's arena, which starts with its size */

static void *tw_allocate(int64_t bytes) {
  bytes = (bytes / TW_HUGE_PAGE + 1) * TW_HUGE_PAGE;
  void *memory = aligned_alloc(TW_HUGE_PAGE, bytes);
  if (memory) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

static int tw_run(const tw_Call *call, tw_Function *function, void *const *arguments,
                  const int64_t *sizes, char *arena, void *workspace) {
  void *buffers[call->place_count];
  int64_t own_sizes[call->size_count + 1];
  char *const bases[] = {NULL, arena, (char *)tw_constants, tw_precomputed};
  for (int n = 0; n < call->place_count; n++) {
    const tw_Place place = call->places[n];
    buffers[n] = place.base == TW_ARGUMENT ? arguments[place.at] : bases[place.base] + place.at;
  }
  for (int n = 0; n < call->size_count; n++) own_sizes[n] = sizes[call->sizes[n]];
  const int status = function(buffers, own_sizes, workspace);
  return status ? status + call->first_failure : 0;
}

/* Computes what follows from the constants alone. That reads no argument and no size. */
static int tw_prepare(void) {
  void *const arguments[TW_ARGUMENTS] = {0};
  const int64_t sizes[TW_SIZES + 1] = {0};
  char *scratch = tw_allocate(TW_PREPARE_BYTES);
  if (!tw_precomputed) tw_precomputed = tw_allocate(TW_PRECOMPUTED_BYTES);
  int status = scratch && tw_precomputed ? 0 : TW_OUT_OF_MEMORY;
  for (int version = 0; version < TW_VERSIONS; version++)
    for (const tw_Call *call = tw_versions[version]; call->run && !status; call++)
      if (call->prepare) status = tw_run(call, call->prepare, arguments, sizes, scratch, scratch);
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

static int tw_call(void *const *arguments, const int64_t *sizes) {
  const int version = tw_check(arguments, sizes);
  int status = version < 0 ? version : tw_start();
  if (status) return status;
  const int64_t arena_bytes[] = TW_ARENA_BYTES, bytes = arena_bytes[version] + TW_CACHE_LINE;
  int64_t *block = __atomic_exchange_n(&tw_spare, NULL, __ATOMIC_ACQ_REL);
  if (!block || *block < bytes) {
    free(block);
    if (!(block = tw_allocate(bytes))) return TW_OUT_OF_MEMORY;
    *block = bytes;
  }
  char *arena = (char *)block + TW_CACHE_LINE;
  for (const tw_Call *call = tw_versions[version]; call->run && !status; call++)
    status = tw_run(call, call->run, arguments, sizes, arena, arena + call->workspace);
  free(__atomic_exchange_n(&tw_spare, block, __ATOMIC_ACQ_REL));
  return status;
}
