// Resizes pixels of any size to 224x224 RGB.
#pragma once

#include "a4d/detector.hpp"

namespace a4d {

constexpr int kSize = 224;
constexpr std::size_t kRowBytes = kSize * 3;
constexpr std::size_t kResizedBytes = kSize * kRowBytes;

enum class ResizeMode { squash, crop };
enum class Resizer { pillow, fixed_point, box };

// Writes kResizedBytes bytes, identical to those of runtime/a4d/image/resize.py.
void resize_image(const Image& image, ResizeMode mode, Resizer resizer, std::uint8_t* output);

void swap_red_and_blue(std::uint8_t* pixels, std::size_t pixel_count);

}  // namespace a4d
