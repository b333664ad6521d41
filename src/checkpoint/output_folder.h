#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace nybble {

// A file that is being written. Every failure names it. Threads may write different parts at once.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(int64_t offset, std::string_view bytes) const;
  void sync() const;

 private:
  void check(bool succeeded) const;

  std::string path_;
  int fd_;
};

// A checkpoint's folder in the making. Its files lie in a subfolder until `commit` moves them up,
// config.json last, so nothing opens as a model before all of it is on the disk. Without a commit,
// the destructor removes what was made.
class OutputFolder {
 public:
  // Refuses a folder that is not empty, or lies within `source`.
  OutputFolder(std::string path, const std::string& source);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  std::string path_of(std::string_view file) const;
  void write(std::string_view file, std::string_view contents) const;
  // Copies the tokenizer, the templates and whatever else is neither weights nor their config.
  void copy_companions(const std::string& source) const;
  void commit();

 private:
  std::string path_;
  bool remove_path_ = false;
};

}  // namespace nybble
