// Everything the kernels include. It must come before an instruction set is switched on: the linker merges inline
// functions across files, and could otherwise keep a copy that this CPU cannot run.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "../steps.h"

#define LFM2_PRAGMA(text) _Pragma(#text)
#define LFM2_UNROLL LFM2_PRAGMA(GCC unroll 16)
#ifdef __clang__
#define LFM2_BEGIN_TARGET(features) \
  LFM2_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LFM2_END_TARGET LFM2_PRAGMA(clang attribute pop)
#else
#define LFM2_BEGIN_TARGET(features) \
  LFM2_PRAGMA(GCC push_options)     \
  LFM2_PRAGMA(GCC target(features))
#define LFM2_END_TARGET LFM2_PRAGMA(GCC pop_options)
#endif
