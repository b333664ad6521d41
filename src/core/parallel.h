#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

namespace nybble {

// Calls work(0) to work(count - 1) in any order. Inside another such loop it uses one thread.
// An exception may not leave a parallel region, so the first one is kept and thrown after it.
template <class Work>
void parallel_for(int64_t count, int threads, const Work& work) {
  std::atomic<bool> failed = false;
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1)
  for (int64_t i = 0; i < count; ++i) {
    if (failed) continue;
    try {
      work(i);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace nybble
