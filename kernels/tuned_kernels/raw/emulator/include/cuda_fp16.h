#pragma once

#define HALF __half
#define WORD half
#define FORMAT 5, 10
#include "emulator/half_type.h"

using half = __half;
using half2 = __half2;
