#include "runtime/weight_loader.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "core/numeric.h"
#include "core/parallel.h"
#include "runtime/allocate.h"
#include "runtime/packing.h"

namespace nybble {
namespace {

// A piece stays in a core's cache between reading and packing. A batch holds enough of them to keep
// many threads evenly busy, and is one copy to a GPU.
constexpr int64_t kPieceBytes = int64_t{512} << 10;
constexpr int64_t kBatchBytes = int64_t{64} << 20;

// Some panels of one matrix, and where they go in the allocation.
struct Piece {
  Packing packing;
  int64_t matrix;
  int64_t first_panel;
  int64_t panels;
  int64_t offset;

  int64_t end() const { return offset + panels * packing.panel_bytes(); }
};

using Batch = std::span<const Piece>;

int64_t bytes_of(Batch batch) { return batch.back().end() - batch.front().offset; }

void cut_into_pieces(const Packing& packing, int64_t offset, std::vector<Piece>& pieces) {
  const int64_t step = std::max<int64_t>(1, kPieceBytes / packing.panel_bytes());
  for (int64_t matrix = 0; matrix < packing.matrices(); ++matrix) {
    for (int64_t first = 0; first < packing.panels_per_matrix(); first += step) {
      pieces.push_back(
          {packing, matrix, first, std::min(step, packing.panels_per_matrix() - first), offset});
      offset = pieces.back().end();
    }
  }
}

std::vector<Batch> group_into_batches(Batch pieces) {
  std::vector<Batch> batches;
  while (!pieces.empty()) {
    size_t count = 1;
    while (count < pieces.size() && bytes_of(pieces.first(count + 1)) <= kBatchBytes) ++count;
    batches.push_back(pieces.first(count));
    pieces = pieces.subspan(count);
  }
  return batches;
}

void pack_batch(Batch batch, const WeightReader& reader, int threads, std::byte* to) {
  parallel_for(std::ssize(batch), threads, [&](int64_t index) {
    const Piece& piece = batch[index];
    piece.packing.pack(reader, piece.matrix, piece.first_panel, piece.panels,
                       to + (piece.offset - batch.front().offset));
  });
}

// Staging buffers that take turns, so that one is packed while the others are copied.
class Uploader {
 public:
  Uploader(Backend& backend, int64_t buffer_bytes)
      : backend_(backend), buffer_bytes_(buffer_bytes), stream_(backend.make_stream()) {}

  std::byte* next_buffer() {
    std::ranges::rotate(buffers_, buffers_.begin() + 1);
    Buffer& buffer = buffers_.front();
    if (buffer.memory) {
      buffer.copied->wait();
    } else {
      buffer = {backend_.allocate_staging(buffer_bytes_), backend_.make_event()};
    }
    return buffer.memory.get();
  }

  void send(std::byte* to, int64_t bytes) {
    backend_.copy(to, buffers_.front().memory.get(), bytes, stream_.get());
    buffers_.front().copied->mark(stream_.get());
  }

  void finish() { backend_.synchronize(stream_.get()); }

 private:
  struct Buffer {
    Memory memory;
    std::unique_ptr<Event> copied;
  };

  Backend& backend_;
  int64_t buffer_bytes_;
  std::shared_ptr<void> stream_;
  std::array<Buffer, 3> buffers_;
};

}  // namespace

LoadedWeights load_weights(std::span<const Weight> weights, std::span<const PackedWeight> packed,
                           std::shared_ptr<const WeightSource> source, Backend& backend,
                           const LoadProgress& progress) {
  if (packed.empty()) return {};
  require(source != nullptr, "the graph has weights, but no source was given for them");
  const int64_t total = total_bytes(packed);
  LoadedWeights loaded{.memory = allocate_or_refuse(backend, total, "the weights")};

  std::vector<Piece> pieces;
  int64_t offset = 0;
  for (const PackedWeight& array : packed) {
    const Weight* gate = array.gate == kAbsent ? nullptr : &weights[array.gate];
    cut_into_pieces(Packing(*array.layout, weights[array.weight], gate), offset, pieces);
    loaded.addresses.push_back(loaded.memory.get() + offset);
    offset += round_up(array.bytes, kBufferAlignment);
  }
  const std::vector<Batch> batches = group_into_batches(pieces);

  const WeightReader reader(std::move(source));
  Uploader uploader(backend, bytes_of(std::ranges::max(batches, {}, bytes_of)));
  for (const Batch batch : batches) {
    if (progress) progress(batch.front().offset, total);
    std::byte* place = loaded.memory.get() + batch.front().offset;
    if (backend.device().kind == DeviceKind::cpu) {
      pack_batch(batch, reader, backend.device().processors, place);
    } else {
      pack_batch(batch, reader, omp_get_max_threads(), uploader.next_buffer());
      uploader.send(place, bytes_of(batch));
    }
  }
  uploader.finish();
  if (progress) progress(total, total);
  return loaded;
}

}  // namespace nybble
