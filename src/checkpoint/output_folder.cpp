#include "checkpoint/output_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "core/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnfinished = "unfinished";
constexpr const char* kConfig = "config.json";

bool is_companion(const std::string& name) {
  constexpr std::array kWeights{".safetensors", ".index.json", ".bin",  ".pt", ".pth",
                                ".gguf",        ".onnx",       ".ckpt", ".h5", ".msgpack"};
  return !name.starts_with('.') && name != kConfig && name != "hf_quant_config.json" &&
         std::ranges::none_of(kWeights, [&](const char* end) { return name.ends_with(end); });
}

bool lies_within(const fs::path& path, const fs::path& folder) {
  std::error_code error;
  fs::path ancestor = fs::weakly_canonical(fs::absolute(path, error), error);
  for (; ancestor.has_relative_path(); ancestor = ancestor.parent_path()) {
    if (fs::equivalent(ancestor, folder, error)) return true;
  }
  return false;
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (std::error_code ignored; entry->is_regular_file(ignored)) files.push_back(entry->path());
  }
  require(!error, "{}: cannot list the folder: {}", folder.string(), error.message());
  return files;
}

}  // namespace

OutputFile::OutputFile(std::string path)
    : path_(std::move(path)),
      fd_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  check(fd_ >= 0);
}

OutputFile::~OutputFile() { close(fd_); }

void OutputFile::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(fd_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check(written > 0);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void OutputFile::sync() const { check(fdatasync(fd_) == 0); }

void OutputFile::check(bool succeeded) const {
  if (!succeeded) fail("{}: cannot write: {}", path_, std::generic_category().message(errno));
}

OutputFolder::OutputFolder(std::string path, const std::string& source) : path_(std::move(path)) {
  require(!path_.empty(), "output: expected a folder, found an empty name");
  require(!lies_within(path_, source), "{}: expected a folder outside the source, {}", path_,
          source);
  std::error_code error;
  if (fs::exists(path_, error)) {
    require(fs::is_directory(path_, error), "{}: expected a new or empty folder, found a file",
            path_);
    require(!fs::exists(path_of(""), error),
            "{}: not empty: another run is writing here, or was killed; if so, delete the folder",
            path_);
    require(fs::is_empty(path_, error), "{}: not empty; expected a new or empty folder", path_);
  }
  remove_path_ = fs::create_directories(path_, error);
  // Of two runs that start together, only one makes this.
  const bool made = !error && fs::create_directory(path_of(""), error);
  require(made, "{}: cannot write: {}", path_, error ? error.message() : "another run is doing so");
}

OutputFolder::~OutputFolder() {
  std::error_code error;
  fs::remove_all(path_of(""), error);
  if (remove_path_) fs::remove(path_, error);
}

std::string OutputFolder::path_of(std::string_view file) const {
  return fs::path(path_) / kUnfinished / file;
}

void OutputFolder::write(std::string_view file, std::string_view contents) const {
  const OutputFile output(path_of(file));
  output.write(0, contents);
  output.sync();
}

void OutputFolder::copy_companions(const std::string& source) const {
  for (const fs::path& file : files_in(source)) {
    const std::string name = file.filename();
    if (!is_companion(name)) continue;
    std::error_code error;
    if (fs::is_empty(file, error)) {
      write(name, "");
    } else {
      write(name, MappedFile(file).contents());
    }
  }
}

void OutputFolder::commit() {
  std::vector<fs::path> files = files_in(path_of(""));
  std::ranges::partition(files, [](const fs::path& file) { return file.filename() != kConfig; });
  for (const fs::path& file : files) {
    std::error_code error;
    fs::rename(file, path_ / file.filename(), error);
    require(!error, "{}: cannot move the file: {}", file.string(), error.message());
  }
  remove_path_ = false;
}

}  // namespace nybble
