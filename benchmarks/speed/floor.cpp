// The two things that an int8 pass cannot avoid, with nothing around them: the dot products, and reading the weights.
#include <cstddef>
#include <cstdint>

// Ten sums in registers 0-9 keep every port busy. In assembly, as a compiler would spill them or hoist the products.
// Every byte is 1, so the sums count the products made, and that count is returned.
#define DOT_PRODUCTS(name, mm, bytes, each, instructions)                                                          \
  extern "C" int64_t name(int64_t products) {                                                                      \
    const uint32_t byte_ones = 0x01010101, short_ones = 0x00010001;                                                \
    uint32_t lane;                                                                                                 \
    asm volatile(                                                                                                  \
        "vzeroall\n"                                                                                               \
        "vpbroadcastd %[byte_ones], %%" mm "13\n"                                                                  \
        "vpbroadcastd %[byte_ones], %%" mm "14\n"                                                                  \
        "vpbroadcastd %[short_ones], %%" mm "15\n"                                                                 \
        ".p2align 6\n"                                                                                             \
        "1: .irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n" instructions ".endr\n"                                       \
        "sub %[step], %[products]\n"                                                                               \
        "jg 1b\n"                                                                                                  \
        ".irp sum, 1, 2, 3, 4, 5, 6, 7, 8, 9\n vpaddd %%xmm\\sum, %%xmm0, %%xmm0\n .endr\n"                        \
        "vmovd %%xmm0, %[lane]\n"                                                                                  \
        "vzeroupper"                                                                                               \
        : [products] "+r"(products), [lane] "=r"(lane)                                                             \
        : [byte_ones] "m"(byte_ones), [short_ones] "m"(short_ones), [step] "i"(10 * bytes * each)                  \
        : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",  \
          "xmm12", "xmm13", "xmm14", "xmm15");                                                                     \
    return int64_t(lane) * (bytes / 4);                                                                            \
  }

// Without VNNI, four 16-bit sums of products are added before they are widened: ten instructions for four.
#define WITHOUT_VNNI(mm)                                      \
  "vpxor %%xmm11, %%xmm11, %%xmm11\n .rept 4\n"               \
  "vpmaddubsw %%" mm "13, %%" mm "14, %%" mm "12\n"           \
  "vpaddw %%" mm "12, %%" mm "11, %%" mm "11\n .endr\n"       \
  "vpmaddwd %%" mm "15, %%" mm "11, %%" mm "11\n"             \
  "vpaddd %%" mm "11, %%" mm "\\sum, %%" mm "\\sum\n"

DOT_PRODUCTS(avx2, "ymm", 32, 4, WITHOUT_VNNI("ymm"))
DOT_PRODUCTS(avx_vnni, "ymm", 32, 1, "%{vex%} vpdpbusd %%ymm13, %%ymm14, %%ymm\\sum\n")
DOT_PRODUCTS(avx512, "zmm", 64, 4, WITHOUT_VNNI("zmm"))
DOT_PRODUCTS(avx512_vnni, "zmm", 64, 1, "vpdpbusd %%zmm13, %%zmm14, %%zmm\\sum\n")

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
