#pragma once

// A split model runs in the processes of an MPI job, its ranks. The LLM stays outside that job and
// directs it through a socket, so a rank that dies costs the caller an error and no more.

#include <string>

#include "nybble/export.h"

namespace nybble {

// The LLM's end of a stream socket to rank 0. It serves one model at a time, and stays the
// caller's.
struct RankConnection {
  int descriptor = -1;
  double timeout_seconds = 60;  // As the ranks have it.
};

struct RankOptions {
  int descriptor = -1;          // The socket's other end. Only rank 0 uses it.
  double timeout_seconds = 60;  // A rank that makes no progress for this long ends the job.
  std::string mpi_library = "libmpi_abi.so.1";  // Any with the standard ABI of MPI 5.
  std::string nccl_library = "libnccl.so.2";    // Loaded only for GPUs.
};

// Joins the MPI job that started this process, and runs its share of each model until the socket is
// closed. A process can do so once. If it throws, the process must exit, which ends the job.
NYBBLE_API void serve_as_rank(const RankOptions& options);

}  // namespace nybble
