// Stands in for NVIDIA's header.
#pragma once
struct nv_bfloat16 {
  unsigned short bits;
  operator float() const { return __builtin_bit_cast(float, (unsigned)bits << 16); }
};
