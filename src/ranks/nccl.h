#pragma once

#include <memory>
#include <string>

#include "runtime/backend.h"
#include "runtime/communicator.h"

namespace nybble::ranks {

// One rank makes the id, and all join with it.
std::string make_nccl_id(const std::string& library);

// The communicator of GPUs. Returns once every rank has called it.
std::shared_ptr<Communicator> join_nccl(const std::string& library, const std::string& id, int rank,
                                        int ranks, Backend& gpu);

}  // namespace nybble::ranks
