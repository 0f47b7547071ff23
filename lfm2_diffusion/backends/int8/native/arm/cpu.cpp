#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#include "../steps.h"

namespace lfm2 {

extern const Kernels kNeonPlain, kNeon, kNeonI8mm;

std::vector<const Kernels*> usable_kernels() {
#ifdef __APPLE__
  int i8mm = 0;
  size_t size = sizeof i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
  const bool dot = true;  // since the M1
#else
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1,
             i8mm = getauxval(AT_HWCAP2) >> 13 & 1;  // older headers lack the names
#endif
  std::vector<const Kernels*> kernels;
  if (i8mm) kernels.push_back(&kNeonI8mm);
  if (dot) kernels.push_back(&kNeon);
  kernels.push_back(&kNeonPlain);
  return kernels;
}

}  // namespace lfm2
