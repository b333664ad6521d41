// nybble-prove GPU [TARGET]: the child process of backends/cuda/proof.h.

#include <exception>
#include <iostream>
#include <string>

#include "backends/cuda/proof.h"
#include "core/error.h"

int main(int count, char** arguments) {
  using namespace nybble::cuda;
  try {
    nybble::require(count == 2 || count == 3, "usage: {} GPU [TARGET]", kProofProgram);
    const auto backend = open_unproven(std::stoi(arguments[1]), count == 3 ? arguments[2] : "");
    std::cout << kProofStarted << std::flush;
    compare_with_portable(backend);
    std::cout << kProofPassed << std::flush;
    return 0;
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
    return 1;
  }
}
