#include "ranks/world.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "core/error.h"
#include "ranks/library.h"
#include "ranks/watchdog.h"

namespace nybble::ranks {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// The MPI 5 standard fixes these values for every implementation. Handles are pointer-sized.
using Handle = intptr_t;
constexpr Handle kSum = 0x21;
constexpr Handle kMinimum = 0x22;
constexpr Handle kWorld = 0x101;
constexpr Handle kNoInfo = 0x130;
constexpr Handle kFloat = 0x210;
constexpr Handle kByte = 0x247;
constexpr Handle kInt64 = 0x258;
constexpr Handle kInPlace = 1;
constexpr int kThreadFunneled = 1024;
constexpr int kSharedMemory = 221;

// Calls return no errors: by default, MPI ends the job on one.
struct Mpi {
  using Query = int(Handle group, int* answer);
  using Init = int(int* argc, char*** argv, int wanted, int* given);
  using Split = int(Handle group, int kind, int key, Handle info, Handle* part);
  using Test = int(Handle* request, int* done, void* status);
  using Barrier = int(Handle group, Handle* request);
  using Broadcast = int(void* data, int64_t count, Handle type, int root, Handle group,
                        Handle* request);
  using Reduce = int(const void* from, void* to, int64_t count, Handle type, Handle op,
                     Handle group, Handle* request);
  using Gather = int(Handle in_place, int64_t unused_count, Handle unused_type, void* to,
                     int64_t count, Handle type, Handle group, Handle* request);

  Library library;
  Init* init = library.find<Init>("MPI_Init_thread");
  int (*finalize)() = library.find<int()>("MPI_Finalize");
  int (*abort)(Handle, int) = library.find<int(Handle, int)>("MPI_Abort");
  Query* rank = library.find<Query>("MPI_Comm_rank");
  Query* size = library.find<Query>("MPI_Comm_size");
  Split* split = library.find<Split>("MPI_Comm_split_type");
  Test* test = library.find<Test>("MPI_Test");
  Barrier* barrier = library.find<Barrier>("MPI_Ibarrier");
  Broadcast* broadcast = library.find<Broadcast>("MPI_Ibcast_c");
  Reduce* reduce = library.find<Reduce>("MPI_Iallreduce_c");
  Gather* gather = library.find<Gather>("MPI_Iallgather_c");
};

// MPI's own waits spin, and it moves data only while it is polled. So a rank polls for as long as a
// transfer should take, then sleeps for a fraction of what it has waited so far.
constexpr Seconds kLeastPolling{200e-6};
constexpr double kSlowBytesPerSecond = 1e8;
constexpr double kSleepShare = 0.1;
constexpr Seconds kLongestSleep{2e-3};
constexpr int kPollsAtOnce = 8;
constexpr unsigned kAbortSeconds = 2;
constexpr int64_t kSmallBytes = 64 << 10;

int ask(Mpi::Query* query, Handle group) {
  int answer = 0;
  query(group, &answer);
  return answer;
}

}  // namespace

struct World::State {
  explicit State(const std::string& library) : mpi{Library(library, "MPI")} {}

  // `start` begins a collective with the request that it is given.
  template <class Start>
  void complete(int64_t bytes, const Start& start) {
    Handle request = 0;
    if (bytes > kSmallBytes) {  // So that the longer polling starts only once all have come.
      mpi.barrier(kWorld, &request);
      wait(request, kLeastPolling);
    }
    start(&request);
    wait(request, kLeastPolling + Seconds(static_cast<double>(bytes) / kSlowBytesPerSecond));
  }

  void wait(Handle request, Seconds polling) {
    const auto start = Clock::now();
    while (true) {
      int done = 0;
      for (int i = 0; i < kPollsAtOnce && done == 0; ++i) mpi.test(&request, &done, nullptr);
      if (done != 0) break;
      const Seconds waited = Clock::now() - start;
      if (waited < polling) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min(waited * kSleepShare, kLongestSleep));
      }
    }
    watchdog.feed();
  }

  void broadcast(void* data, int64_t bytes, int root) {
    complete(bytes,
             [&](Handle* request) { mpi.broadcast(data, bytes, kByte, root, kWorld, request); });
  }

  [[noreturn]] void end_job() const {
    alarm(kAbortSeconds);  // In case MPI itself is stuck.
    mpi.abort(kWorld, 1);
    _exit(1);
  }

  Mpi mpi;
  Watchdog watchdog{kStartSeconds, [this] { end_job(); }};
  Handle machine = 0;
};

World::World(const std::string& mpi_library, double timeout_seconds)
    : state_(std::make_unique<State>(mpi_library)) {
  int given = 0;
  state_->mpi.init(nullptr, nullptr, kThreadFunneled, &given);
  state_->mpi.split(kWorld, kSharedMemory, 0, kNoInfo, &state_->machine);
  state_->watchdog.set_limit(timeout_seconds);
}

World::~World() = default;

int World::rank() const { return ask(state_->mpi.rank, kWorld); }

int World::size() const { return ask(state_->mpi.size, kWorld); }

int World::local_rank() const { return ask(state_->mpi.rank, state_->machine); }

int World::local_size() const { return ask(state_->mpi.size, state_->machine); }

void World::sum(const void* x, void* total, int64_t count, DType dtype, Stream /*stream*/) {
  require(dtype == DType::f32, "MPI sums only float32, found {}", to_string(dtype));
  state_->complete(count * size_of(dtype), [&](Handle* request) {
    state_->mpi.reduce(x, total, count, kFloat, kSum, kWorld, request);
  });
}

void World::gather(void* parts, int64_t part_bytes, Stream /*stream*/) {
  state_->complete(part_bytes * size(), [&](Handle* request) {
    state_->mpi.gather(kInPlace, 0, kByte, parts, part_bytes, kByte, kWorld, request);
  });
}

void World::barrier() {
  state_->complete(0, [&](Handle* request) { state_->mpi.barrier(kWorld, request); });
}

void World::broadcast(std::string& bytes, int root) {
  int64_t size = std::ssize(bytes);
  state_->broadcast(&size, sizeof size, root);
  bytes.resize(size);
  state_->broadcast(bytes.data(), size, root);
}

void World::minimize(std::span<int64_t> values) {
  const std::vector own(values.begin(), values.end());
  state_->complete(0, [&](Handle* request) {
    state_->mpi.reduce(own.data(), values.data(), std::ssize(own), kInt64, kMinimum, kWorld,
                       request);
  });
}

void World::end_job() const { state_->end_job(); }

void World::leave() {
  barrier();
  state_->mpi.finalize();
}

}  // namespace nybble::ranks
