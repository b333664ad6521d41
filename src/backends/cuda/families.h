#pragma once

// Each family of kernels has registry entries in a .cpp file and, under the same names, launches in
// a .cu file. registry.cpp joins the first and launches.cu the second.

#include <string_view>
#include <vector>

#include "runtime/kernel.h"

namespace nybble::cuda {

struct NamedLaunch {
  std::string_view name;
  Launch launch;
};

std::vector<KernelEntry> matmul_kernels();
std::vector<NamedLaunch> matmul_launches();

std::vector<KernelEntry> attention_kernels();
std::vector<NamedLaunch> decode_launches();
std::vector<NamedLaunch> dense_attention_launches();
std::vector<NamedLaunch> head_linear_launches();
std::vector<NamedLaunch> prefill_launches();

std::vector<KernelEntry> recurrent_kernels();
std::vector<NamedLaunch> recurrent_step_launches();
std::vector<NamedLaunch> recurrent_chunked_launches();

std::vector<KernelEntry> general_kernels();
std::vector<NamedLaunch> general_launches();

std::vector<KernelEntry> latent_kernels();
std::vector<NamedLaunch> latent_launches();

std::vector<KernelEntry> collective_kernels();
std::vector<NamedLaunch> collective_launches();

std::vector<KernelEntry> small_op_kernels();
std::vector<NamedLaunch> elementwise_launches();
std::vector<NamedLaunch> logits_launches();
std::vector<NamedLaunch> norm_launches();
std::vector<NamedLaunch> rowwise_launches();
std::vector<NamedLaunch> sample_launches();

// The plug-in's launch of the kernel with this name. Throws if there is none.
Launch find_launch(std::string_view kernel);

}  // namespace nybble::cuda
