#pragma once

// Threads. A loop ends when its tasks are done, not when every thread has checked in, so a thread
// that has lost its core to another process holds up only the task in its hands.

#include <algorithm>
#include <cstdint>
#include <functional>

#include "core/numeric.h"

namespace nybble::cpu {

// Runs `work` on the calling thread, while the others stand by for its parallel loops.
void with_team(int threads, const std::function<void()>& work);

void run_tasks(int threads, int64_t tasks, const std::function<void(int64_t)>& body);

// Calls body(task) once for each task below `tasks`, on the surrounding team or else on one of its
// own. Neighbouring tasks mostly run on one thread, in order. The body may not throw or loop in
// parallel itself, and its result must not depend on the thread that runs it.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body) {
  run_tasks(threads, tasks, std::cref(body));  // A reference is stored without allocating.
}

// The number of floats that are worth handing to another thread, for a cheap operation.
constexpr int64_t kTaskElements = 16384;

inline int threads_for(int threads, int64_t elements) {
  return elements > kTaskElements ? threads : 1;
}

// Calls body(row) for each of `rows` rows that cost about `columns` cheap operations.
template <class Body>
void for_each_row(int threads, int64_t rows, int64_t columns, const Body& body) {
  const int64_t task_rows = ceil_div(kTaskElements, std::max<int64_t>(columns, 1));
  parallel_for(threads, ceil_div(rows, task_rows), [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * task_rows);
    for (int64_t row = task * task_rows; row < end; ++row) body(row);
  });
}

}  // namespace nybble::cpu
