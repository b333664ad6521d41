#include "backends/cuda/proof.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <system_error>
#include <thread>

#include "core/error.h"

namespace nybble::cuda {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// All that arrives in time, with a last line that says so if the writer has not finished by then.
std::string read_until(int pipe, Clock::time_point end) {
  std::string output;
  std::array<char, 512> buffer{};
  for (auto now = Clock::now(); now < end; now = Clock::now()) {
    pollfd ready{.fd = pipe, .events = POLLIN};
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - now);
    if (poll(&ready, 1, static_cast<int>(left.count())) <= 0) continue;
    const ssize_t bytes = read(pipe, buffer.data(), buffer.size());
    if (bytes == 0) return output;
    output.append(buffer.data(), std::max<ssize_t>(bytes, 0));
  }
  return output + "\nit did not finish in time";
}

// What the child writes. Its exit status is lost to a host program that reaps its own children.
std::string output_of(Proof proof) {
  std::array<int, 2> pipe{};
  if (pipe2(pipe.data(), O_CLOEXEC) != 0) return std::generic_category().message(errno);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, pipe[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, pipe[1], STDERR_FILENO);
  std::vector<char*> arguments(proof.command.size() + 1);
  std::ranges::transform(proof.command, arguments.begin(), [](auto& word) { return word.data(); });
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(pipe[1]);

  std::string output =
      error != 0 ? text("{}: {}", proof.command[0], std::generic_category().message(error))
                 : read_until(pipe[0], Clock::now() + proof.deadline);
  close(pipe[0]);
  if (error == 0 && waitpid(child, nullptr, WNOHANG) == 0) {
    kill(child, SIGKILL);
    // A process that is stuck in the driver may take long to die.
    std::thread([child] { waitpid(child, nullptr, 0); }).detach();
  }
  return output;
}

std::string last_line(std::string output) {
  output.erase(output.find_last_not_of('\n') + 1);
  return output.substr(output.rfind('\n') + 1);
}

// Processes that start together each write a whole file. Without one, the proof just runs again.
void remember(const fs::path& path, const std::string& verdict) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  const fs::path draft = text("{}.{}", path.string(), getpid());
  if (std::ofstream(draft) << verdict << '\n' << std::flush) fs::rename(draft, path, error);
  fs::remove(draft, error);
}

}  // namespace

std::string failure_of(const Proof& proof) {
  std::string verdict;
  if (!std::getline(std::ifstream(proof.verdict), verdict) || verdict.empty()) {
    const std::string output = output_of(proof);
    const bool silent = output.empty() || output.ends_with(kProofStarted);
    verdict = silent ? "it crashed" : last_line(output);
    if (output.find(kProofStarted) == std::string::npos) return "it could not start: " + verdict;
    if (!proof.verdict.empty()) remember(proof.verdict, verdict);
  }
  if (verdict + '\n' == kProofPassed) return {};
  if (proof.verdict.empty()) return verdict;
  return text("{}; to try again, delete {}", verdict, proof.verdict.string());
}

}  // namespace nybble::cuda
