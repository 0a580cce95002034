#include "views.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <numeric>

namespace a4d {
namespace {

constexpr std::ptrdiff_t kCropSize = 56;
constexpr std::ptrdiff_t kCropsPerStrip = kSize / kCropSize;
constexpr std::ptrdiff_t kAlignment = 8;
constexpr std::ptrdiff_t kMaxPitch = kSize - kCropSize;
constexpr std::ptrdiff_t kMinLongSideCrops = 4, kMinShortSideCrops = 2;
constexpr std::ptrdiff_t kMaxCropsPerView = 512;
constexpr std::size_t kSignatureBlockSize = 28, kSignatureBlockRowBytes = 3 * kSignatureBlockSize;
constexpr int kMaxSignatureDifference = 2 * kSignatureBlockSize * kSignatureBlockRowBytes;  // 2 levels on average

std::ptrdiff_t divide_rounding_up(std::ptrdiff_t dividend, std::ptrdiff_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

std::vector<std::ptrdiff_t> list_axis_origins(std::ptrdiff_t side, bool is_long_side) {
  const std::ptrdiff_t last_block = std::max<std::ptrdiff_t>(side - kCropSize, 0) / kAlignment;
  const std::ptrdiff_t count_for_pitch = divide_rounding_up(side - kSize + kAlignment - 1, kMaxPitch);
  const std::ptrdiff_t min_count = is_long_side ? kMinLongSideCrops : kMinShortSideCrops;
  const std::ptrdiff_t count_for_coverage = std::min(min_count, divide_rounding_up(side, kCropSize));
  const std::ptrdiff_t count = std::min(std::max(count_for_pitch, count_for_coverage), last_block + 1);
  const std::ptrdiff_t extent = std::min(last_block, (count - 1) * kMaxPitch / kAlignment);
  const std::ptrdiff_t margin = divide_rounding_up(last_block - extent, 2);
  std::vector<std::ptrdiff_t> origins;
  for (std::ptrdiff_t index = 0; index < count; ++index)
    origins.push_back(kAlignment * (margin + index * extent / std::max<std::ptrdiff_t>(count - 1, 1)));
  return origins;
}

// Reflects `index` into [0, side), repeating the edge pixel.
std::ptrdiff_t mirror_index(std::ptrdiff_t index, std::ptrdiff_t side) {
  index %= 2 * side;
  return index < side ? index : 2 * side - 1 - index;
}

void copy_crop(const Image& image, std::ptrdiff_t left, std::ptrdiff_t top, std::uint8_t* output) {
  for (std::ptrdiff_t y = 0; y < kCropSize; ++y, output += kRowBytes) {
    const std::uint8_t* row = image.pixels + mirror_index(top + y, image.height) * image.stride;
    if (image.width >= kCropSize) {
      std::memcpy(output, row + 3 * left, 3 * kCropSize);
    } else {
      for (std::ptrdiff_t x = 0; x < kCropSize; ++x)
        std::memcpy(output + 3 * x, row + 3 * mirror_index(x, image.width), 3);
    }
    if (image.order == Order::bgr) swap_red_and_blue(output, kCropSize);
  }
}

void append_views(const Image& image, const Preprocessing& preprocessing, std::vector<View>& views) {
  View resized(kResizedBytes);
  resize_image(image, preprocessing.resize, preprocessing.resizer, resized.data());
  if (!preprocessing.crops || (image.width == kSize && image.height == kSize)) {
    views.push_back(std::move(resized));
    return;
  }
  const bool is_wide = image.width >= image.height;
  const auto lefts = list_axis_origins(image.width, is_wide), tops = list_axis_origins(image.height, !is_wide);
  const auto crop_count = static_cast<std::ptrdiff_t>(lefts.size() * tops.size());
  const std::ptrdiff_t view_count = divide_rounding_up(crop_count, kMaxCropsPerView);
  for (std::ptrdiff_t first = 0; first < view_count; ++first) {
    const std::ptrdiff_t slot_count = divide_rounding_up(crop_count - first, view_count);
    View& view = views.emplace_back(resized);
    view.resize(kResizedBytes + divide_rounding_up(slot_count, kCropsPerStrip) * kCropSize * kRowBytes);
    for (std::ptrdiff_t slot = 0; slot < slot_count; ++slot) {
      const std::size_t index = first + slot * view_count;
      const std::size_t offset = (slot / kCropsPerStrip * kRowBytes + slot % kCropsPerStrip * 3) * kCropSize;
      copy_crop(image, lefts[index % lefts.size()], tops[index / lefts.size()], &view[kResizedBytes + offset]);
    }
  }
}

std::vector<std::uint8_t> composite_over(const Image& image, const std::vector<std::uint8_t>& alpha, int background) {
  std::vector<std::uint8_t> pixels(3 * alpha.size());
  for (std::ptrdiff_t y = 0, index = 0; y < image.height; ++y) {
    for (std::ptrdiff_t x = 0; x < 3 * image.width; ++x, ++index) {
      const int colour = image.pixels[y * image.stride + x], opacity = alpha[index / 3];
      pixels[index] = static_cast<std::uint8_t>((colour * opacity + background * (255 - opacity) + 127) / 255);
    }
  }
  return pixels;
}

// Returns the sum of the bytes in each block of the view.
std::vector<int> compute_signature(const View& view) {
  constexpr std::size_t kBlocksPerRow = kSize / kSignatureBlockSize;
  std::vector<int> sums(view.size() / (kSignatureBlockSize * kSignatureBlockRowBytes));
  for (std::size_t offset = 0; offset < view.size(); offset += kSignatureBlockRowBytes) {
    int& sum =
        sums[offset / kRowBytes / kSignatureBlockSize * kBlocksPerRow + offset % kRowBytes / kSignatureBlockRowBytes];
    sum = std::accumulate(view.data() + offset, view.data() + offset + kSignatureBlockRowBytes, sum);
  }
  return sums;
}

}  // namespace

std::vector<View> make_views(const Image& image, const std::vector<std::uint8_t>& alpha,
                             const Preprocessing& preprocessing) {
  std::vector<View> views;
  append_views(image, preprocessing, views);
  const auto is_transparent = [](std::uint8_t opacity) { return opacity < 255; };
  if (preprocessing.composites && std::any_of(alpha.begin(), alpha.end(), is_transparent)) {
    for (const int background : {255, 0}) {
      const auto pixels = composite_over(image, alpha, background);
      append_views({pixels.data(), image.width, image.height, 3 * image.width, image.order}, preprocessing, views);
    }
  }
  return views;
}

std::vector<View> make_views(const Decoded& image, const Preprocessing& preprocessing) {
  std::vector<View> views = make_views(image.as_image(), image.alpha, preprocessing);
  if (preprocessing.composites && !image.clipped.empty()) {
    auto clipped =
        make_views({image.clipped.data(), image.width, image.height, 3 * image.width}, image.alpha, preprocessing);
    std::move(clipped.begin(), clipped.end(), std::back_inserter(views));
  }
  return views;
}

std::size_t count_distinct_views(const std::vector<View>& views) {
  if (views.size() == 1) return 1;
  std::vector<std::vector<int>> counted;
  for (const View& view : views) {
    auto signature = compute_signature(view);
    const auto is_repeated_by_view = [&](const std::vector<int>& earlier) {
      return std::equal(earlier.begin(), earlier.end(), signature.begin(), signature.end(),
                        [](int one, int other) { return std::abs(one - other) <= kMaxSignatureDifference; });
    };
    if (std::none_of(counted.begin(), counted.end(), is_repeated_by_view)) counted.push_back(std::move(signature));
  }
  return counted.size();
}

}  // namespace a4d
