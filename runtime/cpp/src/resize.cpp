// The residual network is sensitive to the exact bicubic filter, and no C++ library matches Python's resizers.
// So this one does: the same taps, the same integer weights, and a rounding to 8 bits after each pass.
#include "resize.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>

#include "limits.hpp"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define A4D_HAS_AVX2_KERNEL
#endif

namespace a4d {
namespace {

constexpr int kPillowFractionBits = 22;

// The source pixels behind one output pixel.
template <class Weight>
struct Taps {
  std::ptrdiff_t first;
  std::vector<Weight> weights;
};

template <class Weight>
struct Filter {
  std::vector<Taps<Weight>> outputs;
  int fraction_bits;
};

struct Plane {
  Plane(std::ptrdiff_t width, std::ptrdiff_t height) : bytes(3 * width * height), width(width), height(height) {}
  Image as_image() const { return {bytes.data(), width, height, width * 3}; }

  std::vector<std::uint8_t> bytes;
  std::ptrdiff_t width, height;
};

double evaluate_cubic(double x) {
  x = std::abs(x);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

std::vector<Taps<double>> compute_exact_taps(std::ptrdiff_t source, std::ptrdiff_t scaled) {
  const double scale = static_cast<double>(source) / static_cast<double>(scaled);
  const double stretch = std::max(scale, 1.0), support = 2 * stretch, inverse = 1 / stretch;
  std::vector<Taps<double>> outputs(scaled);
  for (std::ptrdiff_t index = 0; index < scaled; ++index) {
    auto& [first, weights] = outputs[index];
    const double centre = (static_cast<double>(index) + 0.5) * scale;
    first = std::max<std::ptrdiff_t>(static_cast<std::ptrdiff_t>(centre - support + 0.5), 0);
    weights.resize(std::min(static_cast<std::ptrdiff_t>(centre + support + 0.5), source) - first);
    for (std::size_t tap = 0; tap < weights.size(); ++tap)
      weights[tap] = evaluate_cubic((static_cast<double>(first + tap) - centre + 0.5) * inverse);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight /= total;
  }
  return outputs;
}

// For the middle kSize pixels of an axis scaled from `source` to `scaled`. 32-bit weights have Pillow's precision, and
// 16-bit weights the highest at which the largest fits.
template <class Weight>
Filter<Weight> make_filter(std::ptrdiff_t source, std::ptrdiff_t scaled) {
  const auto exact = compute_exact_taps(source, scaled);
  double largest = 0;
  for (const auto& taps : exact)
    largest = std::max(largest, *std::max_element(taps.weights.begin(), taps.weights.end()));
  Filter<Weight> filter{std::vector<Taps<Weight>>(kSize), kPillowFractionBits - (sizeof(Weight) == 2)};
  while (std::round(std::ldexp(largest, filter.fraction_bits)) > std::numeric_limits<Weight>::max())
    --filter.fraction_bits;
  const auto offset = std::lrint(static_cast<double>(scaled - kSize) / 2);  // ties to even, as Python
  for (int index = 0; index < kSize; ++index) {
    const auto& [first, weights] = exact[offset + index];
    filter.outputs[index] = {first, std::vector<Weight>(weights.size())};
    for (std::size_t tap = 0; tap < weights.size(); ++tap)
      filter.outputs[index].weights[tap] = static_cast<Weight>(std::lround(weights[tap] * (1 << filter.fraction_bits)));
  }
  return filter;
}

#ifdef A4D_HAS_AVX2_KERNEL
// Filters 32 bytes at a time, and returns the number done. Compilers do not find the paired 16-bit multiplication.
__attribute__((target("avx2"))) std::ptrdiff_t filter_row_with_avx2(const std::uint8_t* in, std::ptrdiff_t stride,
                                                                    std::ptrdiff_t length,
                                                                    const std::vector<std::int16_t>& weights, int shift,
                                                                    std::uint8_t* out) {
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (shift - 1));
  const auto count = static_cast<std::ptrdiff_t>(weights.size());
  std::ptrdiff_t x = 0;
  for (; x + 32 <= length; x += 32) {
    __m256i sums[4] = {half, half, half, half};
    for (std::ptrdiff_t tap = 0; tap < count; tap += 2) {
      const bool has_next = tap + 1 < count;
      const __m256i pair =
          _mm256_unpacklo_epi16(_mm256_set1_epi16(weights[tap]), _mm256_set1_epi16(has_next ? weights[tap + 1] : 0));
      const __m256i row = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + tap * stride + x));
      const __m256i next = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + (tap + has_next) * stride + x));
      const __m256i halves[2] = {_mm256_unpacklo_epi8(row, next), _mm256_unpackhi_epi8(row, next)};
      for (int index = 0; index < 4; ++index) {
        const __m256i words =
            index % 2 ? _mm256_unpackhi_epi8(halves[index / 2], zero) : _mm256_unpacklo_epi8(halves[index / 2], zero);
        sums[index] = _mm256_add_epi32(sums[index], _mm256_madd_epi16(words, pair));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, shift);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                                                 _mm256_packs_epi32(sums[2], sums[3])));
  }
  return x;
}
#endif

template <class Weight>
Plane filter_columns(const Image& image, const Filter<Weight>& filter) {
  Plane plane(image.width, kSize);
  const int shift = filter.fraction_bits;
  const std::ptrdiff_t length = 3 * image.width;
  std::vector<std::int32_t> sums;
  std::uint8_t* out = plane.bytes.data();
  for (const auto& [first, weights] : filter.outputs) {
    const std::uint8_t* const top = image.pixels + first * image.stride;
    std::ptrdiff_t start = 0;
#ifdef A4D_HAS_AVX2_KERNEL
    if constexpr (sizeof(Weight) == 2)
      if (__builtin_cpu_supports("avx2")) start = filter_row_with_avx2(top, image.stride, length, weights, shift, out);
#endif
    sums.assign(length - start, 1 << (shift - 1));
    for (std::size_t tap = 0; tap < weights.size(); ++tap) {
      const std::uint8_t* const in = top + static_cast<std::ptrdiff_t>(tap) * image.stride + start;
      const Weight weight = weights[tap];
      for (std::ptrdiff_t x = 0; x < length - start; ++x) sums[x] += weight * in[x];
    }
    out = std::transform(sums.begin(), sums.end(), out + start, [shift](std::int32_t sum) {
      return static_cast<std::uint8_t>(std::clamp(sum >> shift, 0, 255));
    });
  }
  return plane;
}

Plane transpose_image(const Image& image) {
  constexpr std::ptrdiff_t kBandHeight = 32;
  Plane plane(image.height, image.width);
  const Image source = image;  // local copies, which the writes cannot alias
  std::uint8_t* const out = plane.bytes.data();
  for (std::ptrdiff_t top = 0; top < source.height; top += kBandHeight)
    for (std::ptrdiff_t x = 0; x < source.width; ++x)
      for (std::ptrdiff_t y = top; y < std::min(top + kBandHeight, source.height); ++y)
        std::memcpy(out + 3 * (x * source.height + y), source.pixels + y * source.stride + 3 * x, 3);
  return plane;
}

// Filtering down the columns vectorizes, and filtering along the rows does not.
template <class Weight>
Plane filter_rows(const Image& image, const Filter<Weight>& filter) {
  return transpose_image(filter_columns(transpose_image(image).as_image(), filter).as_image());
}

template <class Weight>
Plane resample_image(const Image& image, ResizeMode mode) {
  const std::ptrdiff_t shorter = std::min(image.width, image.height);
  const auto scaled = [&](std::ptrdiff_t side) { return mode == ResizeMode::crop ? kSize * side / shorter : kSize; };
  const auto horizontal = make_filter<Weight>(image.width, scaled(image.width));
  const auto vertical = make_filter<Weight>(image.height, scaled(image.height));
  // The order changes the rounding. Pillow 13 filters the columns first only if they shrink far more.
  const std::ptrdiff_t height_reduction = image.height - scaled(image.height);
  if (sizeof(Weight) == 2 || (height_reduction > 0 && height_reduction > 2 * (image.width - scaled(image.width))))
    return filter_rows(filter_columns(image, vertical).as_image(), horizontal);
  return filter_columns(filter_rows(image, horizontal).as_image(), vertical);
}

// Equal boxes that cover the middle `extent` pixels of an axis, but for a remainder shorter than one box.
struct Boxes {
  Boxes(std::ptrdiff_t side, std::ptrdiff_t extent)
      : length(std::max<std::ptrdiff_t>(extent / kSize, 1)),
        count(extent / length),
        start((side - count * length) / 2) {}
  std::ptrdiff_t length, count, start;
};

Plane reduce_boxes(const Image& image, ResizeMode mode) {
  const std::ptrdiff_t shorter = std::min(image.width, image.height);
  const Boxes columns(image.width, mode == ResizeMode::crop ? shorter : image.width);
  const Boxes rows(image.height, mode == ResizeMode::crop ? shorter : image.height);
  const auto area = static_cast<std::uint32_t>(columns.length * rows.length);
  Plane plane(columns.count, rows.count);
  std::vector<std::uint32_t> column_sums(3 * columns.count * columns.length);
  std::uint8_t* out = plane.bytes.data();
  for (std::ptrdiff_t row = 0; row < rows.count; ++row) {
    std::fill(column_sums.begin(), column_sums.end(), 0);
    for (std::ptrdiff_t y = 0; y < rows.length; ++y) {
      const std::uint8_t* in = image.pixels + (rows.start + row * rows.length + y) * image.stride + 3 * columns.start;
      std::transform(column_sums.begin(), column_sums.end(), in, column_sums.begin(), std::plus<std::uint32_t>());
    }
    const std::uint32_t* sums = column_sums.data();
    for (std::ptrdiff_t column = 0; column < columns.count; ++column) {
      std::uint32_t totals[3] = {area / 2, area / 2, area / 2};
      for (std::ptrdiff_t x = 0; x < columns.length; ++x)
        for (std::uint32_t& total : totals) total += *sums++;
      for (const std::uint32_t total : totals) *out++ = static_cast<std::uint8_t>(total / area);
    }
  }
  return plane;
}

Plane apply_resizer(const Image& image, ResizeMode mode, Resizer resizer) {
  if (resizer == Resizer::box)
    return resample_image<std::int32_t>(reduce_boxes(image, mode).as_image(), ResizeMode::squash);
  return resizer == Resizer::pillow ? resample_image<std::int32_t>(image, mode)
                                    : resample_image<std::int16_t>(image, mode);
}

}  // namespace

void resize_image(const Image& image, ResizeMode mode, Resizer resizer, std::uint8_t* output) {
  check_size(image.width, image.height);
  if (!image.pixels) throw ImageError("its pixel pointer is null");
  if (std::abs(image.stride) < image.width * 3) throw ImageError("its stride is less than three bytes a pixel");
  if (image.width == kSize && image.height == kSize) {
    for (int row = 0; row < kSize; ++row)
      std::memcpy(output + row * kSize * 3, image.pixels + row * image.stride, kSize * 3);
  } else {
    std::memcpy(output, apply_resizer(image, mode, resizer).bytes.data(), kResizedBytes);
  }
  if (image.order == Order::bgr) swap_red_and_blue(output, kSize * kSize);
}

void swap_red_and_blue(std::uint8_t* pixels, std::size_t pixel_count) {
  for (std::size_t index = 0; index < pixel_count; ++index) std::swap(pixels[3 * index], pixels[3 * index + 2]);
}

}  // namespace a4d
