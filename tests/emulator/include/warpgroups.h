// Models of sm_90's asynchronous product, after "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Operation".
#pragma once
namespace ptx {

// An element of the matrix that a descriptor names. Only the swizzle of 128 bytes is modelled.
UNCHECKED static unsigned short described(unsigned long descriptor, bool is_turned, int line, int term) {
  if (descriptor >> 46 != 1 << 16) emulated_fault(715);
  unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  unsigned address = start + (is_turned ? line / 64 * leading + term / 8 * stride + term % 8 * 128 + line % 64 * 2
                                        : line / 8 * stride + line % 8 * 128 + term * 2);
  address ^= (address >> 7 & 7) << 4;
  return *(const unsigned short *)(shared_at(address & -16) + address % 16);
}

// One thread's part of a product that has been issued, with the sums that it found then.
struct Product {
  unsigned long left, right;
  bool left_turned, right_turned;
  float (*widen)(unsigned short);
  int count, group;
  float *sums[128], early[128];

  UNCHECKED void compute(float *found) const {
    int lane = threadIdx.x % 32, top = threadIdx.x % 128 / 32 * 16;
    for (int i = 0; i < count; i++) {
      Place own = in_c(lane, i % 4);
      found[i] = 0;
      for (int term = 0; term < 16; term++)
        found[i] += widen(described(left, left_turned, top + own.row, term)) *
                    widen(described(right, right_turned, i / 4 * 8 + own.column, term));
    }
  }
};
const int MOST_PENDING = 16;
static struct Queue { Product products[MOST_PENDING]; int issued, done, groups; } queues[256];

UNCHECKED static void fence_proxy_async_shared__cta() { has_unpublished_copies[threadIdx.x] = false; }
static void wgmma_fence_sync_aligned() {}
UNCHECKED static void wgmma_commit_group_sync_aligned() { queues[threadIdx.x].groups++; }

// A product may read its factors at any time until its wait. So it reads them at both ends, and a change gives NaN.
UNCHECKED static void wgmma_wait_group_sync_aligned(int pending) {
  Queue &queue = queues[threadIdx.x];
  for (; queue.done < queue.issued; queue.done++) {
    Product &one = queue.products[queue.done % MOST_PENDING];
    if (one.group >= queue.groups - pending) break;
    float late[128];
    one.compute(late);
    for (int i = 0; i < one.count; i++) *one.sums[i] += bits_of(late[i]) == bits_of(one.early[i]) ? late[i] : __builtin_nanf("");
  }
}

// The operands are the sums, two descriptors, three scales of 1, and whether each factor is transposed.
template <int count, class... Operands> UNCHECKED static void issue(float (*widen)(unsigned short), Operands &&...operands) {
  static_assert(sizeof...(operands) == count + 7);
  Queue &queue = queues[threadIdx.x];
  if (has_unpublished_copies[threadIdx.x] || queue.issued - queue.done == MOST_PENDING) emulated_fault(715);
  void *given[] = {&operands...}, **rest = given + count;
  for (int scale = 2; scale < 5; scale++)
    if (*(int *)rest[scale] != 1) emulated_fault(715);
  Product &one = queue.products[queue.issued++ % MOST_PENDING];
  one.left = *(unsigned long *)rest[0], one.right = *(unsigned long *)rest[1];
  one.left_turned = *(int *)rest[5], one.right_turned = *(int *)rest[6];
  one.widen = widen, one.count = count, one.group = queue.groups;
  for (int i = 0; i < count; i++) one.sums[i] = (float *)given[i];
  one.compute(one.early);
}
#define GROUP_PRODUCT(columns, type)                                                                          \
  template <class... Operands>                                                                                \
  static void wgmma_mma_async_sync_aligned_m64n##columns##k16_f32_##type##_##type(Operands &&...operands) {   \
    issue<columns / 2>(from_##type, operands...);                                                             \
  }
GROUP_PRODUCT(128, f16)
GROUP_PRODUCT(128, bf16)
GROUP_PRODUCT(256, f16)
GROUP_PRODUCT(256, bf16)
}
