#pragma once

// What is known of cards without asking one, for both the library and the plug-in.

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

// By architecture; the first card of each stands for it. The H100's rates are measured, the others'
// are those of the data sheets.
inline constexpr std::array kTargets{
    Target{"a100", 80, 108, 163, 79, 2.039e12, 312e12},
    Target{"rtx3090", 86, 82, 99, 24, 0.936e12, 71e12},
    Target{"rtx4090", 89, 128, 99, 24, 1.008e12, 165e12},
    Target{"h100", 90, 132, 227, 79, 3.198e12, 805e12},
    Target{"h200", 90, 132, 227, 139, 4.8e12, 805e12},
    Target{"b200", 100, 148, 227, 178, 8e12, 2250e12},
    Target{"rtx5090", 120, 170, 99, 31, 1.792e12, 209e12},
};

// "RTX 4090" and "rtx-4090" are "rtx4090"; "sm_90" is "sm90".
inline std::string letters_and_digits(std::string_view name) {
  std::string result;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) result += static_cast<char>(std::tolower(c));
  }
  return result;
}

}  // namespace nybble::cuda
