#include "runtime/weight_loader.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "backends/cpu/cpu.h"
#include "core/error.h"
#include "core/numeric.h"
#include "runtime/packing.h"
#include "support/interpreter.h"
#include "support/refusals.h"
#include "support/test_weights.h"
#include "support/wrapped_backend.h"

namespace nybble::test {
namespace {

// Row-major f32, with any panel height and interleave.
class PlainLayout final : public Layout {
 public:
  PlainLayout(int64_t panel, int64_t interleave) : panel_(panel), interleave_(interleave) {}

  std::string_view name() const override { return "plain"; }
  int64_t panel_rows() const override { return panel_; }
  int64_t interleave_rows() const override { return interleave_; }
  int64_t panel_bytes(const Encoding& /*encoding*/, int64_t columns) const override {
    return panel_ * columns * 4;
  }
  void pack(const Rows& rows, std::byte* panel) const override {
    for (int64_t row = 0; row < panel_; ++row) {
      decode_row(rows, row, reinterpret_cast<float*>(panel) + row * rows.columns);
    }
  }
  void unpack(const std::byte* panel, const Encoding& encoding, int64_t columns,
              float* values) const override {
    std::memcpy(values, panel, panel_bytes(encoding, columns));
  }

 private:
  int64_t panel_;
  int64_t interleave_;
};

// Host memory that the loader takes for a GPU's. A copy happens only when it is waited for, as late
// as a GPU might do it, so a staging buffer that is reused too early shows.
class LateCopies final : public WrappedBackend {
 public:
  LateCopies() : WrappedBackend(cpu::open()) {}

  const Device& device() const override { return device_; }
  int64_t free_bytes() const override { return free; }
  void copy(void* to, const void* from, int64_t bytes, Stream /*stream*/) override {
    copies.emplace_back([=] { std::memcpy(to, from, bytes); });
  }
  void synchronize(Stream /*stream*/) override { copy_until(copies.size()); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<Mark>(*this); }

  int64_t free = int64_t{1} << 40;
  std::vector<std::function<void()>> copies;

 private:
  class Mark final : public Event {
   public:
    explicit Mark(LateCopies& backend) : backend_(backend) {}
    void mark(Stream /*stream*/) override { count_ = backend_.copies.size(); }
    void wait() override { backend_.copy_until(count_); }
    void precede(Stream /*stream*/) override {}
    double seconds_since(Event& /*start*/) override { return 0; }

   private:
    LateCopies& backend_;
    size_t count_ = 0;
  };

  void copy_until(size_t count) {
    while (done_ < count) copies[done_++]();
  }

  Device device_{.kind = DeviceKind::cuda, .name = "a GPU"};
  size_t done_ = 0;
};

class WeightLoader : public testing::Test {
 protected:
  void add(const MatrixRef& matrix, const Layout& layout, bool gated = false,
           const TestWeights::Edit& edit = {}) {
    const auto id = static_cast<WeightId>(weights.size());
    weights.push_back(source->add(matrix, encoding_of(Format::nvfp4), edit));
    if (gated) {
      MatrixRef gate = matrix;
      gate.name += ".gate";
      weights.push_back(source->add(gate, encoding_of(Format::nvfp4)));
    }
    packed.push_back({id, gated ? id + 1 : kAbsent, &layout,
                      Packing(layout, weights[id], gated ? &weights.back() : nullptr).bytes()});
  }

  // The definition in runtime/layout.h, written out on whole matrices.
  std::vector<float> expected(const PackedWeight& array) const {
    const WeightReader reader(source);
    const Weight& up = weights[array.weight];
    std::vector<Tensor> parts;
    if (array.gate != kAbsent) parts.push_back(dequantize(reader, weights[array.gate]));
    parts.push_back(dequantize(reader, up));
    const int64_t run = parts.size() == 2 ? array.layout->interleave_rows() : up.rows;
    std::vector<float> values;
    for (int64_t matrix = 0; matrix < up.matrices; ++matrix) {
      for (int64_t row = 0; row < up.rows; row += run) {
        for (const Tensor& part : parts) {
          const int64_t present = std::min(run, up.rows - row) * up.columns;
          const float* first = part.as<float>() + (matrix * up.rows + row) * up.columns;
          values.insert(values.end(), first, first + present);
          values.resize(values.size() + run * up.columns - present);
        }
      }
      values.resize(round_up(values.size(), array.layout->panel_rows() * up.columns));
    }
    return values;
  }

  void expect_loaded(Backend& backend) const {
    const LoadedWeights loaded = load_weights(weights, packed, source, backend);
    for (size_t i = 0; i < packed.size(); ++i) {
      const std::span found(reinterpret_cast<const float*>(loaded.addresses[i]),
                            packed[i].bytes / 4);
      EXPECT_TRUE(std::ranges::equal(found, expected(packed[i]))) << weights[packed[i].weight].name;
      EXPECT_EQ(reinterpret_cast<uintptr_t>(found.data()) % kBufferAlignment, 0);
    }
  }

  std::shared_ptr<TestWeights> source = std::make_shared<TestWeights>();
  std::vector<Weight> weights;
  std::vector<PackedWeight> packed;
  LateCopies gpu;
};

TEST_F(WeightLoader, InterleavesAndPadsAnyPanels) {
  const std::vector<PlainLayout> layouts{{1, 1}, {16, 8}, {16, 16}, {8, 32}, {12, 5}, {128, 8}};
  for (const PlainLayout& layout : layouts) {
    for (const int64_t rows : {1, 16, 75}) {
      for (const bool gated : {false, true}) {
        add({text("{}, {}, {}, {}", layout.panel_rows(), layout.interleave_rows(), rows, gated), 2,
             rows, rows == 75 ? 3001 : 33},
            layout, gated);
      }
    }
  }
  expect_loaded(*cpu::open());
}

TEST_F(WeightLoader, UploadsManyWeightsInFewCopies) {
  const PlainLayout layout(16, 8);
  for (int i = 0; i < 280; ++i) add({std::to_string(i), 1, 250, 1000}, layout);
  expect_loaded(gpu);
  EXPECT_EQ(gpu.allocations, 1);
  EXPECT_EQ(gpu.copies.size(), 5);
}

TEST_F(WeightLoader, RefusesWhatDoesNotFitBeforeReading) {
  add({"w", 1, 50000, 10000}, dense_layout(), false, [](Rows&, int64_t) { ADD_FAILURE(); });
  gpu.free = 500'000'000;
  EXPECT_REFUSED(load_weights(weights, packed, source, gpu), "2.00 GB", "500.0 MB", "a GPU");
  EXPECT_EQ(gpu.allocations, 0);
}

TEST_F(WeightLoader, PassesOnAnErrorFromAnyThread) {
  add({"w", 1, 4000, 1000}, dense_layout(), false,
      [](Rows&, int64_t first_row) { require(first_row < 2000, "w is cut off"); });
  EXPECT_REFUSED(load_weights(weights, packed, source, *cpu::open(4)), "w is cut off");
}

TEST_F(WeightLoader, ReportsProgressAndCanBeCancelled) {
  std::atomic<int64_t> rows_read = 0;
  add({"w", 1, 20000, 1024}, dense_layout(), false,
      [&](Rows& rows, int64_t) { rows_read += rows.rows; });
  std::vector<int64_t> seen;
  load_weights(weights, packed, source, gpu, [&](int64_t done, int64_t total) {
    EXPECT_EQ(total, packed[0].bytes);
    seen.push_back(done);
  });
  EXPECT_EQ(seen, (std::vector<int64_t>{0, 64 << 20, packed[0].bytes}));
  EXPECT_EQ(rows_read.exchange(0), 20000);

  const auto cancel = [](int64_t done, int64_t) { require(done == 0, "cancelled"); };
  EXPECT_REFUSED(load_weights(weights, packed, source, *cpu::open(), cancel), "cancelled");
  EXPECT_LT(rows_read, 20000);
}

}  // namespace
}  // namespace nybble::test
