#pragma once

#include "cuda_fp16.h"

#define HALF __nv_bfloat16
#define WORD bfloat16
#define FORMAT 8, 7
#include "emulator/half_type.h"

using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
