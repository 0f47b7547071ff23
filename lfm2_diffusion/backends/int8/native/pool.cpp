#include "pool.h"

#include <algorithm>
#include <chrono>

namespace lfm2 {
namespace {

// Longer than Python takes between two passes of one answer.
constexpr auto kPatience = std::chrono::milliseconds(3);
constexpr int kSpinsPerYield = 256;
// A claim waits for the thread's loads and stores in flight, so each takes one in so many of a share's open items.
constexpr int kClaimedPart = 2;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("isb");  // `yield` takes no time on most cores
#endif
}

// False if `ready` has not come true within kPatience.
template <typename Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (ready()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++loops_;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int count, const void* body, Call call) {
  if (count == 1) return call(body, 0, 0);
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const int end = shares_[thread].end = share_start(count, thread + 1);
    shares_[thread].left.store(end - share_start(count, thread), std::memory_order_release);
  }
  ++loops_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::work(int thread) {
  int finished = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    Share& share = shares_[(thread + offset) % threads()];
    for (int seen; (seen = share.left.load(std::memory_order_relaxed)) > 0;) {
      const int claimed = ceil_div(seen, kClaimedPart);
      int left = share.left.fetch_sub(claimed, std::memory_order_acquire);
      for (const int stop = std::max(left - claimed, 0); left > stop; --left, ++finished) {
        call_(body_, share.end - left, thread);
      }
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  uint64_t seen = 0;
  const auto new_loop = [&] { return loops_ != seen; };
  while (!stopping_) {
    if (!spin_until(new_loop)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, new_loop);
      --sleepers_;
    }
    seen = loops_;
    work(thread);
  }
}

}  // namespace lfm2
