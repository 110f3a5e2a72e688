#pragma once

#define HALF __half
#define WORD half
#define FORMAT 5, 10
#ifdef __CUDA_NO_HALF_OPERATORS__
#define NO_OPERATORS
#endif
#ifdef __CUDA_NO_HALF2_OPERATORS__
#define NO_PAIR_OPERATORS
#endif
#include "emulator/half_type.h"

using half = __half;
using half2 = __half2;

#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(0x0001)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_ZERO_FP16 __ushort_as_half(0x0000)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
