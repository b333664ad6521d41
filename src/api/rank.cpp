// A rank's life: rank 0 reads a command from the socket and passes it on, all ranks carry it out,
// and rank 0 replies.

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "api/checkpoints.h"
#include "api/devices.h"
#include "engine/planned_model.h"
#include "nybble/log.h"
#include "nybble/ranks.h"
#include "ranks/channel.h"
#include "ranks/nccl.h"
#include "ranks/world.h"

namespace nybble {
namespace {

using ranks::Command;
using ranks::Message;
using ranks::Reply;

constexpr double kBeatsPerTimeout = 4;
constexpr double kLongestBeatSeconds = 1;

// Thrown on every rank at once. Without a reason, the caller has lost interest.
struct Abandoned : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Rank {
 public:
  explicit Rank(const RankOptions& options)
      : options_(options),
        world_(std::make_shared<ranks::World>(options.mpi_library, options.timeout_seconds)),
        leads_(world_->rank() == 0),
        channel_(options.descriptor, options.timeout_seconds) {}

  void serve() {
    while (true) {
      Message message = next_command();
      const auto command = message.take<Command>();
      if (command == Command::stop) break;
      try {
        carry_out(command, message);
      } catch (const Abandoned& abandoned) {
        const std::string reason = abandoned.what();
        if (!reason.empty()) reply(Reply::failed, reason);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "nybble: rank %d has failed: %s\n", world_->rank(), error.what());
        world_->end_job();
      }
    }
    unload();
    world_->leave();
  }

 private:
  Message next_command() {
    Message message;
    if (leads_) {
      const double seconds =
          std::min(options_.timeout_seconds / kBeatsPerTimeout, kLongestBeatSeconds);
      message = channel_.has_news(seconds) ? channel_.receive().value_or(Message::of(Command::stop))
                                           : Message::of(Command::beat);
      // The others need not hear of what only reads rank 0's results.
      const auto command = static_cast<Command>(message.bytes()[0]);
      if (command == Command::result || command == Command::logits) return message;
    }
    world_->broadcast(message.bytes(), 0);
    return message;
  }

  void carry_out(Command command, Message& message) {
    switch (command) {
      case Command::open:
        return open(message.take<ModelOptions>());
      case Command::load:
        return load(message);
      case Command::launch: {
        int& turn = turns_.at(message.take<int>());
        turn = runner_->launch(message.take<engine::Step>());
        return;
      }
      case Command::result: {
        const engine::StepResult result = runner_->result(turns_.at(message.take<int>()));
        return reply(Reply::done, TokenIds(result.tokens.begin(), result.tokens.end()),
                     result.logprobs);
      }
      case Command::logits: {
        const auto rows = message.take<int64_t>();
        std::vector<float> logits(rows * vocabulary_);
        runner_->read_logits(rows, logits.data());
        return reply(Reply::done, logits);
      }
      case Command::profile:
        return reply(Reply::done, runner_->profile(message.take<engine::Step>()));
      case Command::unload:
        return unload();
      default:
        return world_->barrier();
    }
  }

  void open(const ModelOptions& options) {
    std::string id;
    together([&] {
      require(options.tensor_parallel_size == world_->size(),
              "tensor_parallel_size: expected the {} ranks that were started, found {}",
              world_->size(), options.tensor_parallel_size);
      backend_ = context_of_rank(options.device, options.threads, options.kernels.target,
                                 world_->local_rank(), world_->local_size())
                     .backend();
      if (on_gpu() && leads_) id = ranks::make_nccl_id(options_.nccl_library);
    });
    world_->broadcast(id, 0);
    int64_t free_bytes = 0;
    together([&] {
      require(on_gpu() != id.empty(), "expected a GPU for every rank, or for none");
      communicator_ = on_gpu() ? ranks::join_nccl(options_.nccl_library, id, world_->rank(),
                                                  world_->size(), *backend_)
                               : world_;
      free_bytes = backend_->free_bytes() / (on_gpu() ? 1 : world_->local_size());
    });
    world_->minimize({&free_bytes, 1});
    reply(Reply::opened, backend_->device(), free_bytes);
  }

  void load(Message& message) {
    const auto folder = message.take<std::string>();
    const auto options = message.take<ModelOptions>();
    const auto capacity = message.take<engine::Capacity>();
    together([&] {
      set_warning_handler([](const std::string& /*warning*/) {});  // The caller has given them.
      const Checkpoint checkpoint = checkpoint_to_load(folder, options);
      const Device& device = backend_->device();
      engine::PlannedModel planned =
          engine::plan_model(engine::build_share(checkpoint, options, world_->rank()), checkpoint,
                             options, device, kernels_for(device.kind));
      if (leads_) set_warning_handler({});
      planned.capacity = capacity;
      vocabulary_ = planned.model.vocabulary;
      const auto progress = [&](int64_t done_bytes, int64_t total_bytes) {
        loaded_bytes_ = {done_bytes, total_bytes};
        meet(/*finished=*/false);
      };
      runner_ = planned.load_runner(backend_, progress, on_gpu(), communicator_);
    });
    reply(Reply::done);
  }

  void unload() {
    runner_.reset();
    communicator_.reset();
    loaded_bytes_ = {0, 1};
  }

  // Runs `work`, which may call `meet`, and waits for the others. If it fails on any rank, all
  // throw.
  void together(const std::function<void()>& work) {
    std::string failure;
    try {
      work();
    } catch (const Abandoned&) {
      throw;
    } catch (const std::exception& error) {
      failure = leads_ ? error.what() : text("rank {}: {}", world_->rank(), error.what());
    }
    while (!meet(/*finished=*/true, failure)) {
    }
  }

  // Returns whether all have finished. Meeting often lets a long load outlast the timeout.
  bool meet(bool finished, std::string failure = {}) {
    const bool interrupted = leads_ && channel_.has_news(0);
    std::array<int64_t, 2> least{finished ? 1 : 0,
                                 failure.empty() && !interrupted ? world_->size() : world_->rank()};
    world_->minimize(least);
    if (least[1] < world_->size()) {
      world_->broadcast(failure, static_cast<int>(least[1]));
      throw Abandoned(failure);
    }
    reply(Reply::progress, loaded_bytes_);
    return least[0] == 1;
  }

  template <class... Values>
  void reply(const Values&... values) const {
    if (leads_) channel_.send(Message::of(values...));
  }

  bool on_gpu() const { return backend_->device().kind != DeviceKind::cpu; }

  RankOptions options_;
  std::shared_ptr<ranks::World> world_;
  bool leads_;
  ranks::Channel channel_;
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Communicator> communicator_;
  std::unique_ptr<engine::StepRunner> runner_;
  std::array<int, engine::kTurns> turns_{};  // The runner's, by the caller's.
  int64_t vocabulary_ = 0;
  std::pair<int64_t, int64_t> loaded_bytes_{0, 1};
};

}  // namespace

void serve_as_rank(const RankOptions& options) { Rank(options).serve(); }

}  // namespace nybble
