#include "ranks/nccl.h"

#include <array>
#include <functional>

#include "core/error.h"
#include "ranks/library.h"

namespace nybble::ranks {
namespace {

// As NCCL 2 declares them.
using Id = std::array<char, 128>;
constexpr int kBytes = 0;
constexpr int kFloat32 = 7;
constexpr int kBfloat16 = 9;
constexpr int kSum = 0;

struct Nccl {
  using Describe = const char*(int status);
  using Join = int(void** group, int ranks, Id id, int rank);
  using Reduce = int(const void* from, void* to, size_t count, int type, int op, void* group,
                     Stream stream);
  using Gather = int(const void* from, void* to, size_t count, int type, void* group,
                     Stream stream);

  Library library;
  Describe* describe = library.find<Describe>("ncclGetErrorString");
  int (*make_id)(Id*) = library.find<int(Id*)>("ncclGetUniqueId");
  Join* join = library.find<Join>("ncclCommInitRank");
  int (*leave)(void*) = library.find<int(void*)>("ncclCommDestroy");
  Reduce* reduce = library.find<Reduce>("ncclAllReduce");
  Gather* gather = library.find<Gather>("ncclAllGather");

  void check(int status, const char* what) const {
    if (status != 0) fail("NCCL failed to {}: {}", what, describe(status));
  }
};

void with_device_current(Backend& gpu, std::function<void()> work) {
  gpu.run([](const Plan& /*plan*/,
             const LaunchArgs& args) { (*static_cast<std::function<void()>*>(args.state))(); },
          {}, {.state = &work});
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const std::string& library, const std::string& id, int rank, int ranks,
                   Backend& gpu)
      : nccl_{Library(library, "NCCL")}, rank_(rank) {
    Id bytes{};
    id.copy(bytes.data(), bytes.size());
    with_device_current(
        gpu, [&] { nccl_.check(nccl_.join(&group_, ranks, bytes, rank), "connect the GPUs"); });
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override { nccl_.leave(group_); }

  void sum(const void* x, void* total, int64_t count, DType dtype, Stream stream) override {
    const int type = dtype == DType::f32 ? kFloat32 : kBfloat16;
    nccl_.check(nccl_.reduce(x, total, count, type, kSum, group_, stream), "sum over the GPUs");
  }

  void gather(void* parts, int64_t part_bytes, Stream stream) override {
    const std::byte* own = static_cast<std::byte*>(parts) + rank_ * part_bytes;
    nccl_.check(nccl_.gather(own, parts, part_bytes, kBytes, group_, stream),
                "gather from the GPUs");
  }

 private:
  Nccl nccl_;
  int rank_;
  void* group_ = nullptr;
};

}  // namespace

std::string make_nccl_id(const std::string& library) {
  const Nccl nccl{Library(library, "NCCL")};
  Id id{};
  nccl.check(nccl.make_id(&id), "start");
  return {id.begin(), id.end()};
}

std::shared_ptr<Communicator> join_nccl(const std::string& library, const std::string& id, int rank,
                                        int ranks, Backend& gpu) {
  return std::make_shared<NcclCommunicator>(library, id, rank, ranks, gpu);
}

}  // namespace nybble::ranks
