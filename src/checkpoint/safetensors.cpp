#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <utility>

#include "checkpoint/json.h"
#include "core/error.h"
#include "core/numeric.h"

namespace nybble {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxRank = 16;
constexpr int64_t kMaxElements = int64_t{1} << 48;

Shape parse_shape(const Json& json) {
  if (!json.is_array()) json.refuse("a list of sizes");
  Shape shape = json.as_list<int64_t>();
  if (shape.size() > kMaxRank) json.refuse(text("at most {} axes", kMaxRank));
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxElements / count) json.refuse("sizes from 0 up, 2^48 in all");
    count *= std::max<int64_t>(size, 1);
  }
  return shape;
}

// The offset that this gives counts from the end of the header.
StoredTensor parse_entry(const std::string& name, const Json& entry) {
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  require(name.size() <= kMaxNameBytes && std::ranges::none_of(name, is_control),
          "{}: expected a printable name of at most {} bytes", entry.where(), kMaxNameBytes);
  StoredTensor tensor{.name = name, .dtype = entry.get<std::string>("dtype")};
  const int bits = bits_of_dtype(tensor.dtype);
  if (bits == 0) entry["dtype"].refuse("a safetensors type");
  tensor.shape = parse_shape(entry["shape"]);
  const int64_t total_bits = element_count(tensor.shape) * bits;
  if (total_bits % 8 != 0) entry["shape"].refuse("a whole number of bytes");
  tensor.bytes = total_bits / 8;

  const Json offsets = entry["data_offsets"];
  const std::vector<int64_t> range = offsets.as_list<int64_t>();
  if (range.size() != 2 || range[0] < 0 || range[1] != range[0] + tensor.bytes) {
    offsets.refuse(text("a range of {} bytes for {}", tensor.bytes, tensor.describe()));
  }
  tensor.offset = range[0];
  return tensor;
}

// The tensors must cover the data exactly. This also catches a name that is used twice.
void check_coverage(const TensorMap& tensors, const MappedFile& file, int64_t data_start) {
  std::vector<const StoredTensor*> order;
  for (const auto& [name, tensor] : tensors) order.push_back(&tensor);
  std::ranges::sort(order, {}, [](const auto* x) { return std::pair(x->offset, x->bytes); });
  int64_t end = data_start;
  for (const StoredTensor* tensor : order) {
    require(tensor->offset == end, "{}: {}: expected its data at byte {}, found it at {}",
            file.path(), tensor->name, end, tensor->offset);
    end += tensor->bytes;
  }
  const auto size = std::ssize(file.contents());
  require(end == size, "{}: the file is {}: expected {} bytes, found {}; download it again",
          file.path(), size < end ? "cut off" : "too long", end, size);
}

}  // namespace

int bits_of_dtype(std::string_view dtype) {
  constexpr auto kBits = std::to_array<std::pair<std::string_view, int>>(
      {{"BF16", 16},       {"F32", 32},       {"U8", 8},      {"F8_E4M3", 8}, {"F16", 16},
       {"I8", 8},          {"I32", 32},       {"I64", 64},    {"BOOL", 8},    {"U16", 16},
       {"I16", 16},        {"U32", 32},       {"U64", 64},    {"F64", 64},    {"C64", 64},
       {"F4", 4},          {"F6_E2M3", 6},    {"F6_E3M2", 6}, {"F8_E5M2", 8}, {"F8_E8M0", 8},
       {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}});
  for (const auto& [name, bits] : kBits) {
    if (name == dtype) return bits;
  }
  return 0;
}

std::optional<DType> StoredTensor::float_dtype() const {
  if (dtype == "BF16") return DType::bf16;
  if (dtype == "F16") return DType::f16;
  if (dtype == "F32") return DType::f32;
  return {};
}

int64_t StoredTensor::element_bytes() const { return ceil_div(bits_of_dtype(dtype), 8); }

std::string StoredTensor::describe() const { return dtype + " " + to_string(shape); }

Tensor StoredTensor::elements(int64_t first, int64_t count) const {
  const int64_t size = element_bytes();
  require(first >= 0 && count >= 0 && (first + count) * size <= bytes,
          "{}: cannot read {} elements from element {} of {}", name, count, first, describe());
  Tensor view = file->view(offset + first * size, count * size);
  if (offset % size == 0) return view;
  Tensor copy = Tensor::empty(DType::u8, view.shape);
  std::memcpy(copy.data, view.data, view.bytes());
  return copy;
}

std::vector<float> StoredTensor::floats() const {
  const std::optional<DType> type = float_dtype();
  require(type.has_value(), "{}: expected F32, BF16 or F16, found {}", name, dtype);
  std::vector<float> values(element_count(shape));
  const Tensor data = elements(0, std::ssize(values));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float(data.data, *type, i);
  return values;
}

const StoredTensor* find_tensor(const TensorMap& tensors, const std::string& name) {
  const auto entry = tensors.find(name);
  return entry == tensors.end() ? nullptr : &entry->second;
}

TensorMap read_safetensors(const std::string& path, Json* metadata) {
  const auto file = std::make_shared<MappedFile>(path);
  const std::string_view contents = file->contents();
  require(contents.size() > kLengthBytes, "{}: the file is cut off after {} bytes", path,
          contents.size());
  uint64_t length = 0;
  std::memcpy(&length, contents.data(), kLengthBytes);
  require(contents[kLengthBytes] == '{' && length <= Json::kMaxBytes,
          "{}: not a safetensors file: expected a JSON header of at most {} bytes", path,
          Json::kMaxBytes);
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  require(data_start <= std::ssize(contents),
          "{}: the file is cut off: its header alone has {} bytes, found {}; download it again",
          path, data_start, contents.size());

  const Tensor header_pages = file->view(0, data_start);
  const Json header = Json::parse(contents.substr(kLengthBytes, length), path);
  if (metadata != nullptr) *metadata = header["__metadata__"];
  TensorMap tensors;
  for (const auto& [name, entry] : header.members()) {
    if (name == "__metadata__") continue;
    StoredTensor tensor = parse_entry(name, entry);
    tensor.file = file;
    tensor.offset += data_start;
    tensors.emplace_hint(tensors.end(), name, std::move(tensor));
  }
  check_coverage(tensors, *file, data_start);
  return tensors;
}

}  // namespace nybble
