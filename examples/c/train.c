// Trains a linear classifier through five operators, with no Python and no TVM at run time.
//
//   tvmops compile --dtype float32 -o bundle
//   cc train.c $(pkg-config --cflags --libs "$PWD/bundle/x86-64/tvmops.pc") -o train
//   ./train
#include <stdio.h>
#include <stdlib.h>

#include "tvmops.h"

enum { ROWS = 4001, FEATURES = 37, CLASSES = 11, LOGITS = ROWS * CLASSES, WEIGHTS = FEATURES * CLASSES, STEPS = 20 };

static float x[ROWS * FEATURES], weights[WEIGHTS], dweights[WEIGHTS], decay[WEIGHTS];
static float logits[LOGITS], soft[LOGITS], dfocal[LOGITS], dentropy[LOGITS];
static int32_t labels[ROWS];
static uint8_t one_hot[LOGITS];

static void check(int64_t status) {
  if (status == TVMOPS_OK) return;
  fprintf(stderr, "tvmops: %s\n", tvmops_status_text((int32_t)status));
  exit(1);
}

// Noise, with a bump in the feature that has the number of the row's class.
static void make_data(void) {
  for (uint32_t i = 0; i < ROWS * FEATURES; i++) x[i] = (float)((i * 2654435761u) >> 24) / 256 - 0.5f;
  for (int row = 0; row < ROWS; row++) {
    labels[row] = row % CLASSES;
    x[row * FEATURES + labels[row]] += 1;
    one_hot[row * CLASSES + labels[row]] = 1;
  }
}

int main(void) {
  const tvmops_operand one = tvmops_constant(1), classes = tvmops_array(labels, TVMOPS_INT32, ROWS);
  float focal, entropy, norms[CLASSES], carried[CLASSES];
  make_data();
  check(tvmops_label_smooth_forward_float32(LOGITS, 0.1, tvmops_array(one_hot, TVMOPS_UINT8, LOGITS),
                                            tvmops_constant(1.0 / CLASSES), soft, NULL));
  printf("running the kernels of %s\n", tvmops_architecture());

  // A function allocates its workspace when it is given NULL. This one gets its own, which every step reuses.
  int64_t bytes = tvmops_p_norm_forward_float32_workspace(1, FEATURES, CLASSES, 2, weights, norms, carried, NULL);
  if (bytes < 0) check(bytes);
  void *workspace = malloc((size_t)bytes);

  for (int step = 0; step < STEPS; step++) {
    check(tvmops_mul_forward_float32(ROWS, FEATURES, CLASSES, 0, 0, 1, x, weights, logits, NULL));

    // Each loss with its gradient, as a mean: the focal loss of class labels, and the cross-entropy of dense ones.
    check(tvmops_sigmoid_focal_loss_both_float32(ROWS, CLASSES, /* dense */ 0, 0, 0, TVMOPS_BY_COUNT, logits, classes,
                                                 one, one, one, /* gamma */ 2, 0.25, 0.75, NULL, 0, one, NULL, &focal, NULL,
                                                 dfocal, NULL));
    check(tvmops_sigmoid_cross_entropy_with_logits_both_float32(LOGITS, 1, /* dense */ 1, 0, 0, TVMOPS_BY_COUNT, logits,
                                                                tvmops_array(soft, TVMOPS_FLOAT32, LOGITS), one, one,
                                                                one, one, one, NULL, &entropy, NULL, dentropy, NULL));
    for (int i = 0; i < LOGITS; i++) dfocal[i] += dentropy[i];
    check(tvmops_mul_forward_float32(FEATURES, ROWS, CLASSES, /* x transposed */ 1, 0, 1, x, dfocal, dweights, NULL));

    // A penalty on the 2-norm of each class's weights.
    check(tvmops_p_norm_forward_float32(1, FEATURES, CLASSES, 2, weights, norms, carried, NULL, workspace));
    check(tvmops_p_norm_gradient_float32(WEIGHTS, 2, tvmops_array(carried, TVMOPS_FLOAT32, CLASSES),
                                         tvmops_constant(0.001), one, weights, decay, NULL));

    printf("step %2d: focal %.7e, cross-entropy %.7e, norm %.7e\n", step, focal, entropy, norms[0]);
    for (int i = 0; i < WEIGHTS; i++) weights[i] -= 2 * (dweights[i] + decay[i]);
  }
  free(workspace);
  return 0;
}
