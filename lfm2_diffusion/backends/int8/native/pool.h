// The compute threads. A pass is some hundreds of short loops, so waiting threads spin, and sleep only when idle.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "buffer.h"

namespace lfm2 {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Where `thread`'s share of `count` items begins.
  int share_start(int count, int thread) const { return static_cast<int>(int64_t{count} * thread / threads()); }

  // Calls body(item, thread) for every item, on all threads, the caller's included. A thread works through its own
  // share in order, which lets it prefetch, and then helps with the others': one that has lost its core holds up only
  // what it has claimed. `body` must not throw.
  template <typename Body>
  void for_each(int count, const Body& body) {
    run(count, &body,
        [](const void* erased, int item, int thread) { (*static_cast<const Body*>(erased))(item, thread); });
  }

 private:
  using Call = void (*)(const void* body, int item, int thread);

  struct alignas(kCacheLine) Share {
    std::atomic<int> left{0};  // taking it from n > 0 to n - k claims up to k items from `end - n`
    int end = 0;
  };

  void run(int count, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  // A thread reads these only while it holds a claim, and no loop ends while one is held.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  alignas(kCacheLine) std::atomic<uint64_t> loops_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace lfm2
