// The C library of a bundle that tvmops $version built. Its manual explains each operator's parameters.
//
// Arrays are contiguous and row-major, aligned to their elements, and results overlap no input. float16 and bfloat16
// are passed as their 16 bits. Functions named *_wide compute in float64. Any thread may call any function.
//
// A function's last argument is its workspace: at least the bytes that its *_workspace companion returns for the same
// arguments, aligned to 8, or NULL to have it allocated. A companion that returns less than 0 returns a status.
//
// Above each function are its arrays, and the scalars that each of its kernels in this bundle takes.
#ifndef TVMOPS_H
#define TVMOPS_H

#include <stddef.h>
#include <stdint.h>

// The release of tvmops that wrote this header.
#define TVMOPS_VERSION "$version"

#ifdef __cplusplus
extern "C" {
#endif

// What the functions return. Except for TVMOPS_OUT_OF_MEMORY, a failure writes no result.
enum tvmops_status {
  TVMOPS_OK = 0,
  TVMOPS_BAD_LABEL = 1,
  TVMOPS_OUT_OF_MEMORY = -1,
  TVMOPS_BAD_ARGUMENT = -2,
  TVMOPS_NOT_BUILT = -3,
  TVMOPS_WRONG_CPU = -4
};

// The release of tvmops that built the library, to compare with TVMOPS_VERSION.
const char *tvmops_version(void);

// A sentence that explains a status.
const char *tvmops_status_text(int32_t status);

// The architecture whose kernels run on this CPU, or NULL if the library holds none.
const char *tvmops_architecture(void);

// The most threads for a call. 0 restores the default: TVMOPS_NUM_THREADS, or else the CPUs that the process may use.
int32_t tvmops_set_num_threads(int32_t count);

// The bits of a loss's `label_rules`, which may be joined with |.
enum tvmops_label_rule {
  TVMOPS_IGNORE_INDEX = $IGNORE_INDEX,  // A label that equals `ignore_index` is ignored.
  TVMOPS_IGNORE_NEGATIVE = $IGNORE_NEGATIVE,  // So is any label below 0.
  TVMOPS_NEGATIVE_IS_BACKGROUND = $NEGATIVE_IS_BACKGROUND,  // In a sigmoid loss, a class label below 0 is background.
  TVMOPS_NAN_OUT_OF_RANGE = $NAN_OUT_OF_RANGE  // A label out of range makes its row NaN, and gives no TVMOPS_BAD_LABEL.
};

// The values of a loss's `counted`: what the loss and its gradient are divided by.
enum tvmops_counted {
  TVMOPS_BY_NORMALIZER = 0,  // By `normalizer`.
  TVMOPS_BY_COUNT = 1,  // By the count that a mean divides by, which leaves out the ignored labels.
  // For a sigmoid loss with dense labels, in one pass fewer: `reduced` by the count, and all else by `normalizer`.
  TVMOPS_REDUCED_BY_COUNT = $COUNT_LATE
};

enum tvmops_type {
  TVMOPS_CONSTANT = 0,
$types
};

// A constant, or an array of any type that is broadcast. The shape that it is broadcast to is read as
// [..., outer, outer_repeat, inner, inner_repeat], and the array as [outer, inner].
typedef struct {
  const void *address;
  int64_t type;
  double constant;
  int64_t outer, outer_repeat, inner, inner_repeat;
} tvmops_operand;

// The same value everywhere.
static inline tvmops_operand tvmops_constant(double value) {
  tvmops_operand operand = {NULL, TVMOPS_CONSTANT, value, 1, 1, 1, 1};
  return operand;
}

// Each of `count` values fills `repeat` positions in a row, and then they begin again: a value for each row, say.
static inline tvmops_operand tvmops_repeated(const void *values, enum tvmops_type type, int64_t count, int64_t repeat) {
  tvmops_operand operand = {values, type, 0, 1, 1, count, repeat};
  return operand;
}

// `count` values: one for each position, or one for each column.
static inline tvmops_operand tvmops_array(const void *values, enum tvmops_type type, int64_t count) {
  return tvmops_repeated(values, type, count, 1);
}
$functions

#ifdef __cplusplus
}
#endif
#endif
