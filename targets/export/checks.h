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

/* Of the versions that cover the sizes, the one that was tuned nearest to them; or -1. */
static int tw_nearest_version(const int64_t *sizes) {
  static const struct { int64_t min, opt, max; } ranges[] = TW_RANGES;
  int nearest = -1;
  double least = INFINITY;
  for (int version = 0; version < TW_VERSIONS; version++) {
    double distance = 0;
    for (int n = 0, at = version * TW_SIZES; n < TW_SIZES; n++, at++) {
      const int is_covered = ranges[at].min <= sizes[n] && sizes[n] <= ranges[at].max;
      distance += is_covered ? fabs(log((sizes[n] + 1.0) / (ranges[at].opt + 1.0))) : INFINITY;
    }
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
