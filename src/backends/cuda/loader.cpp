#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "backends/cuda/cuda.h"
#include "backends/cuda/matmul/cublaslt.h"
#include "backends/cuda/plugin.h"
#include "backends/cuda/proof.h"
#include "backends/cuda/targets.h"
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

// From the extra's wheel, which installs beside ours, or else from the system. Never closed.
bool load_cublaslt() {
  const auto wheel = plugin_path().parent_path().parent_path() / "nvidia/cu13/lib" / kCublasLtFile;
  return dlopen(wheel.c_str(), RTLD_NOW) != nullptr || dlopen(kCublasLtFile, RTLD_NOW) != nullptr;
}

// A file for each card, driver and build of the plug-in.
std::filesystem::path verdict_path(const Card& card) {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const bool has_cache = cache != nullptr && *cache == '/';
  if (!has_cache && home == nullptr) return {};
  std::string driver;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), driver);
  const auto built = std::filesystem::last_write_time(plugin_path()).time_since_epoch().count();
  const size_t digest = std::hash<std::string>{}(
      text("{} {} {} {}", driver, card.driver_version, NYBBLE_VERSION, built));
  return text("{}/nybble/proofs/{}-{:x}", has_cache ? cache : text("{}/.cache", home),
              letters_and_digits(card.device.name), digest);
}

// The card, less any native FP4 kernels that it cannot be trusted with.
Device vet(const Card& card, int index, bool prove) {
  Device device = card.device;
  const bool library = has_tensor_memory(device.architecture);
  if (!library && !has_block_scaled_mma(device.architecture)) return device;
  const char* pattern = library ? "*.cublaslt" : "*.fp4";
  if (library && !load_cublaslt()) {
    device.barred.push_back(
        {pattern, "native FP4 needs cuBLASLt: pip install 'nybble[blackwell]'"});
  } else if (prove) {
    const std::string failure =
        failure_of({{plugin_path().replace_filename(kProofProgram), std::to_string(index)},
                    verdict_path(card)});
    if (!failure.empty()) {
      device.barred.push_back({pattern, "native FP4 failed its proof on this card: " + failure});
    }
  }
  return device;
}

std::shared_ptr<Backend> open_card(int index, std::string_view target, bool prove) {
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
    const Device device = vet(card, index, prove);
    return target.empty() ? device : imitate(device, imitated);
  };
  reinterpret_cast<PluginEntry*>(entry)(index, describe, backend);
  return backend;
}

}  // namespace

bool gpu_present() { return !all_gpus_hidden() && has_gpu_device_file(); }

std::shared_ptr<Backend> open(int index, std::string_view target) {
  return open_card(index, target, true);
}

std::shared_ptr<Backend> open_unproven(int index, std::string_view target) {
  return open_card(index, target, false);
}

}  // namespace nybble::cuda
