// The instructions of a warpgroup, which only sm_90 has. The product itself is written for each kernel's tile.

// A matrix in the swizzle of 128 bytes: 1,024 bytes lie between groups of eight rows, and 8,192 between slabs.
INLINE uint64_t descriptor(int offset) {
  return shared_address(offset) >> 4 & 0x3fff | (8192 >> 4) << 16 | (uint64_t)(1024 >> 4) << 32 | (uint64_t)1 << 62;
}

// Lets the products read what this thread has copied.
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
#define await_products(pending) await_product_groups<pending>()
#define multiply_in_group(left_turned, right_turned, left, right, ...) \
  group_product<left_turned, right_turned>(descriptor(left), descriptor(right), __VA_ARGS__)
