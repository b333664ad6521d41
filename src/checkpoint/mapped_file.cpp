#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/numeric.h"

namespace nybble {
namespace {

// One fault may map all the cached pages under its page table, also those that were released
// before. So whole windows of that size are released.
constexpr uintptr_t kFaultWindow = 2 << 20;

class OpenFile {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit OpenFile(const std::string& path)
      : fd_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  ~OpenFile() {
    if (fd_ >= 0) close(fd_);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  int get() const { return fd_; }

 private:
  int fd_;
};

[[noreturn]] void fail_with_errno(const std::string& path) {
  fail("{}: cannot read the file: {}", path, std::generic_category().message(errno));
}

}  // namespace

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
  const OpenFile file(path_);
  struct stat status = {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail_with_errno(path_);
  require(S_ISREG(status.st_mode), "{}: expected a regular file", path_);
  size_ = status.st_size;
  require(size_ > 0, "{}: the file is empty; download it again", path_);
  void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) fail_with_errno(path_);
  data_ = static_cast<char*>(data);
  if (contents().starts_with("version https://git-lfs")) {
    munmap(data_, size_);
    fail("{}: found a Git LFS pointer in place of the file; run `git lfs pull`", path_);
  }
}

MappedFile::~MappedFile() { munmap(data_, size_); }

Tensor MappedFile::view(int64_t offset, int64_t bytes) const {
  const auto base = reinterpret_cast<uintptr_t>(data_);
  const uintptr_t begin = std::max(base, (base + offset) / kFaultWindow * kFaultWindow);
  const uintptr_t end = std::min(base + size_, round_up(base + offset + bytes, kFaultWindow));
  Tensor result = Tensor::borrow(DType::u8, {bytes}, data_ + offset);
  result.owner = std::shared_ptr<void>(
      data_ + (begin - base), [file = shared_from_this(), size = end - begin](void* first) {
        madvise(first, size, MADV_DONTNEED);
      });
  return result;
}

}  // namespace nybble
