#pragma once

// What is known of cards without asking one, for both the library and the plug-in.

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <string_view>

namespace nybble::cuda {

struct Target {
  std::string_view name;
  int architecture;
  int processors;
  int shared_kib_per_block;
  int memory_gib;
  double bytes_per_second;
  double flops_per_second;  // Dense bf16 products, summed in f32.
};

// By architecture; the first card of each stands for it. The H100's rates are measured, and the
// next cards' are those of the data sheets. Rubin's figures are estimates, and `future` is a card
// that is newer than this table, with the least shared memory of any.
inline constexpr std::array kTargets{
    Target{"a100", 80, 108, 163, 79, 2.039e12, 312e12},
    Target{"rtx3090", 86, 82, 99, 24, 0.936e12, 71e12},
    Target{"rtx4090", 89, 128, 99, 24, 1.008e12, 165e12},
    Target{"h100", 90, 132, 227, 79, 3.198e12, 805e12},
    Target{"h20", 90, 78, 227, 95, 4e12, 148e12},
    Target{"h200", 90, 132, 227, 139, 4.8e12, 805e12},
    Target{"b200", 100, 148, 227, 178, 8e12, 2250e12},
    Target{"b300", 103, 148, 227, 267, 8e12, 2250e12},
    Target{"rubin", 107, 224, 227, 268, 22e12, 4000e12},
    Target{"rtx5090", 120, 170, 99, 31, 1.792e12, 209e12},
    Target{"rtxpro6000", 120, 188, 99, 95, 1.792e12, 503e12},
    Target{"dgxspark", 121, 48, 99, 119, 0.273e12, 125e12},
    Target{"future", 130, 128, 99, 24, 1.792e12, 209e12},
};

// What sm_89 and sm_90 added, every later card has too, except for wgmma.
constexpr int feature_level(int architecture) { return std::clamp(architecture, 88, 90); }
// Data-centre Blackwell and Rubin, whose FP4 products need tensor memory.
constexpr bool has_tensor_memory(int architecture) { return architecture / 10 == 10; }
// Desktop Blackwell, whose mma.sync takes FP4 with block scales.
constexpr bool has_block_scaled_mma(int architecture) { return architecture / 10 == 12; }

// "RTX 4090" and "rtx-4090" are "rtx4090"; "sm_90" is "sm90".
inline std::string letters_and_digits(std::string_view name) {
  std::string result;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) result += static_cast<char>(std::tolower(c));
  }
  return result;
}

// The listed card that `name` mentions, or else the newest architecture that is no newer.
inline const Target& nearest_target(std::string_view name, int architecture) {
  const Target* nearest = kTargets.data();
  for (const Target& card : kTargets) {
    if (card.architecture > architecture) break;
    if (card.architecture > nearest->architecture ||
        letters_and_digits(name).find(card.name) != std::string::npos) {
      nearest = &card;
    }
  }
  return *nearest;
}

}  // namespace nybble::cuda
