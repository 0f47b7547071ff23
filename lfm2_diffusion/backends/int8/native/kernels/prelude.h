// Everything the kernels include. It must come before an instruction set is switched on: the linker merges inline
// functions across files, and could otherwise keep a copy that this CPU cannot run.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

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
#define LFM2_ARCH(name)
#elif defined(__aarch64__)
// Here only the assembler is told, as GCC's names for Arm's extensions differ between versions.
#define LFM2_BEGIN_TARGET(features)
#define LFM2_END_TARGET
#define LFM2_ARCH(name) ".arch " name "\n"
#else
#define LFM2_BEGIN_TARGET(features) \
  LFM2_PRAGMA(GCC push_options)     \
  LFM2_PRAGMA(GCC target(features))
#define LFM2_END_TARGET LFM2_PRAGMA(GCC pop_options)
#endif
