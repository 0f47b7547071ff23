// The two things that an int8 pass cannot avoid, with nothing around them: the dot products, and reading the weights.
#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace {

constexpr int kSums = 10;  // independent chains: enough to fill every port

// Operands stay in registers. Assembly keeps the compiler from hoisting a product out of the loop.
#define DOT_PRODUCTS(name, features, Vector, reg, instructions)                                          \
  extern "C" __attribute__((target(features))) int64_t name(int64_t products) {                          \
    Vector sums[kSums] = {}, x, weights, ones, pairs;                                                    \
    __builtin_memset(&x, 3, sizeof x);                                                                   \
    __builtin_memset(&weights, 5, sizeof weights);                                                       \
    for (size_t i = 0; i < sizeof ones / 8; ++i) ones[i] = 0x0001'0001'0001'0001;                        \
    for (; products > 0; products -= kSums * sizeof(Vector)) {                                           \
      _Pragma("GCC unroll 10") for (int i = 0; i < kSums; ++i) {                                         \
        asm volatile(instructions                                                                        \
                     : [sums] "+" reg(sums[i]), [pairs] "=&" reg(pairs)                                  \
                     : [x] reg(x), [weights] reg(weights), [ones] reg(ones));                            \
      }                                                                                                  \
    }                                                                                                    \
    int64_t total = 0;                                                                                   \
    _Pragma("GCC unroll 10") for (int i = 0; i < kSums; ++i) total += uint32_t(sums[i][0]);              \
    return total * sizeof(Vector) / 4 / 15; /* the products made, for as long as a sum fits 32 bits */   \
  }

}  // namespace

// Without VNNI the shortest way to 32-bit sums takes three instructions.
#define WITHOUT_VNNI \
  "vpmaddubsw %[weights], %[x], %[pairs]; vpmaddwd %[ones], %[pairs], %[pairs]; vpaddd %[pairs], %[sums], %[sums]"

DOT_PRODUCTS(avx2, "avx2", __m256i, "x", WITHOUT_VNNI)
DOT_PRODUCTS(avx512, "avx512bw", __m512i, "v", WITHOUT_VNNI)
DOT_PRODUCTS(avx512_vnni, "avx512vnni", __m512i, "v", "vpdpbusd %[weights], %[x], %[sums]")

// Reads several streams at once and asks for each line early: one core cannot fill the memory bus otherwise.
extern "C" uint64_t read_lines(const uint8_t* bytes, size_t size) {
  constexpr size_t kStreams = 4, kLine = 64, kAhead = 2048;
  const size_t stream = size / kStreams;
  uint64_t total = 0;
  for (size_t at = 0; at < stream; at += kLine) {
    for (size_t i = 0; i < kStreams; ++i) {
      __builtin_prefetch(bytes + i * stream + at + kAhead, 0, 2);
      total += bytes[i * stream + at];
    }
  }
  return total;
}
