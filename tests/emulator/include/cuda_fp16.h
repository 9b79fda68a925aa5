// Stands in for NVIDIA's header.
#pragma once
typedef _Float16 half;
#define __ushort_as_half(bits) __builtin_bit_cast(half, bits)
#define __half_as_ushort(value) __builtin_bit_cast(unsigned short, value)
#define __half2float(value) (float)(value)
#define __float2half_rn(value) (half)(value)
