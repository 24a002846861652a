/* What every export does before it runs. The macros that it uses are defined just above. */
#include <math.h>
#include <stdint.h>

#ifdef __cplusplus
#define TW_EXPORTED extern "C" __attribute__((visibility("default")))
#else
#define TW_EXPORTED __attribute__((visibility("default")))
#endif

static inline int64_t tw_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tw_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t tw_quotient(int64_t a, int64_t b) { return b ? a / b - (a % b < 0) : 0; }
static inline int64_t tw_remainder(int64_t a, int64_t b) { return a - b * tw_quotient(a, b); }

typedef struct { int64_t min, opt, max; } tw_Range;

/* How far the sizes are from those that were tuned; infinite outside the ranges. A size whose opt
   is negative does not count. */
static double tw_distance(const tw_Range *ranges, const int64_t *sizes) {
  double distance = 0;
  for (int n = 0; n < TW_SIZES; n++) {
    if (sizes[n] < ranges[n].min || sizes[n] > ranges[n].max) return INFINITY;
    if (ranges[n].opt >= 0) distance += fabs(log((sizes[n] + 1.0) / (ranges[n].opt + 1.0)));
  }
  return distance;
}

/* Of the versions that cover the sizes, the one that was tuned nearest to them; or -1. */
static int tw_nearest_version(const int64_t *sizes) {
  static const tw_Range ranges[] = TW_RANGES;
  int nearest = -1;
  double least = INFINITY;
  for (int version = 0; version < TW_VERSIONS; version++) {
    const double distance = tw_distance(ranges + version * TW_SIZES, sizes);
    if (distance < least) nearest = version, least = distance;
  }
  return nearest;
}

/* The version to run, or a negative status. */
static int tw_check(void *const *arguments, const int64_t *sizes) {
  const int version = tw_nearest_version(sizes);
  if (!TW_EXTENTS_ARE_VALID) return TW_BAD_SIZES;
  const int64_t bytes[] = TW_BYTES;
  const int is_output[] = TW_IS_OUTPUT;
  for (int n = 0; n < TW_ARGUMENTS; n++)
    for (int m = 0; m < n; m++) {
      const intptr_t a = (intptr_t)arguments[n], b = (intptr_t)arguments[m];
      const int overlap = tw_max(a, b) < tw_min(a + bytes[n], b + bytes[m]);
      if (overlap && (is_output[n] || is_output[m])) return TW_OVERLAP;
    }
  return version;
}

TW_EXPORTED const char *TW_ERROR(int status) {
  static const char *const messages[] = TW_MESSAGES;
  const uint64_t at = (int64_t)status - TW_LOWEST_STATUS;
  return at < sizeof messages / sizeof *messages ? messages[at] : "an unknown status";
}
