// Zeroed, cache-line aligned memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace lfm2 {

constexpr size_t kCacheLine = 64;

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// Only ever grows, so a pass no larger than an earlier one allocates nothing. Untouched pages cost no memory.
template <typename T>
class Buffer {
 public:
  // Growing loses the contents.
  void reserve(size_t count) {
    if (count <= capacity_) return;
    capacity_ = 0;
    block_.reset();
    block_.reset(std::calloc(count * sizeof(T) + kCacheLine, 1));
    if (!block_) throw std::bad_alloc();
    capacity_ = count;
  }

  T* data() const {
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_.get()) + kCacheLine - 1) & ~(kCacheLine - 1));
  }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
  size_t capacity_ = 0;
};

}  // namespace lfm2
