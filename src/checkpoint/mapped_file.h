#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "nybble/tensor.h"

namespace nybble {

// A regular file, mapped read-only. Always held by a shared pointer.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  explicit MappedFile(std::string path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::string& path() const { return path_; }
  std::string_view contents() const { return {data_, size_}; }

  // A u8 view. Its pages leave this process's memory when its last copy dies; any other view of
  // them just faults them in again.
  Tensor view(int64_t offset, int64_t bytes) const;

 private:
  std::string path_;
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nybble
