#include <cpuid.h>

#include "../steps.h"

namespace lfm2 {

extern const Kernels kAvx2, kAvxVnni, kAvx512, kAvx512Vnni;

std::vector<const Kernels*> usable_kernels() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned features, other;  // older compilers have no name for AVX-VNNI
  const bool avx_vnni = __get_cpuid_count(7, 1, &features, &other, &other, &other) && features >> 4 & 1;

  std::vector<const Kernels*> kernels;
  if (avx512 && __builtin_cpu_supports("avx512vnni")) kernels.push_back(&kAvx512Vnni);
  if (avx2 && avx_vnni) kernels.push_back(&kAvxVnni);
  if (avx512) kernels.push_back(&kAvx512);
  if (avx2) kernels.push_back(&kAvx2);
  return kernels;
}

}  // namespace lfm2
