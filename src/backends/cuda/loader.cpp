#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "backends/cuda/cuda.h"
#include "backends/cuda/plugin.h"
#include "core/error.h"

namespace nybble::cuda {
namespace {

// CUDA reads the list up to its first entry that is neither an index nor a UUID.
bool all_gpus_hidden() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) return false;
  const std::string_view list = variable;
  const bool starts_with_index = !list.empty() && list[0] >= '0' && list[0] <= '9';
  return !starts_with_index && !list.starts_with("GPU-") && !list.starts_with("MIG-");
}

// Asks the file system, since starting the driver takes a good part of a second.
bool has_gpu_device_file() {
  glob_t found{};
  const bool native = glob("/dev/nvidia[0-9]*", GLOB_NOSORT, nullptr, &found) == 0;
  globfree(&found);
  return native || access("/usr/lib/wsl/lib/libcuda.so.1", F_OK) == 0;
}

// Beside the program or shared library that holds this code.
std::filesystem::path plugin_path() {
  Dl_info info{};
  void* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&plugin_path), &info, &map, RTLD_DL_LINKMAP);
  // A program's own entry has no name, and dli_fname would be its argv[0].
  const char* name = static_cast<const link_map*>(map)->l_name;
  const char* binary = *name == '\0' ? "/proc/self/exe" : name;
  return std::filesystem::weakly_canonical(binary).replace_filename(kPluginFile);
}

}  // namespace

bool gpu_present() { return !all_gpus_hidden() && has_gpu_device_file(); }

std::shared_ptr<Backend> open(int index, std::string_view target) {
  const Device imitated = target.empty() ? Device{} : describe_target(target);
  require(!all_gpus_hidden(), "cannot use a GPU: CUDA_VISIBLE_DEVICES hides them all");
  const std::filesystem::path path = plugin_path();
  require(std::filesystem::exists(path),
          "cannot use a GPU: this build of nybble is CPU-only (there is no {}); install it again "
          "with nvcc on the PATH",
          path.string());
  // Never closed: memory and errors that the plug-in made may outlive the back end.
  void* plugin = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = plugin == nullptr ? nullptr : dlsym(plugin, kPluginEntry);
  if (entry == nullptr) fail("cannot load the CUDA plug-in: {}", dlerror());
  std::shared_ptr<Backend> backend;
  const Describe describe = [&](const Card& card) {
    return target.empty() ? card.device : imitate(card.device, imitated);
  };
  reinterpret_cast<PluginEntry*>(entry)(index, describe, backend);
  return backend;
}

}  // namespace nybble::cuda
