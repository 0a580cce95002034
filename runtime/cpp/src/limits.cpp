#include "limits.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <string>

#include "a4d/detector.hpp"

namespace a4d {
namespace {

constexpr std::uintmax_t kMaxBytes = 400'000'000;
constexpr std::int64_t kMaxPixels = 160'000'000;
constexpr std::int64_t kMaxAspectRatio = 200;

std::mutex queue_mutex, budget_mutex;
std::condition_variable released;
std::int64_t free_pixels = kMaxPixels;

}  // namespace

void check_bytes(std::uintmax_t count) {
  if (count > kMaxBytes)
    throw ImageError("file size " + std::to_string(count) +
                     " exceeds the limit max_bytes=" + std::to_string(kMaxBytes));
}

void check_size(std::int64_t width, std::int64_t height) {
  const auto make_error = [&](const std::string& limit) {
    return ImageError("image size " + std::to_string(width) + "x" + std::to_string(height) + " exceeds the limit " +
                      limit);
  };
  if (width < 1 || height < 1) throw ImageError("it has no pixels");
  if (width > kMaxPixels / height) throw make_error("max_pixels=" + std::to_string(kMaxPixels));
  if (std::max(width, height) > kMaxAspectRatio * std::min(width, height))
    throw make_error("max_aspect_ratio=" + std::to_string(kMaxAspectRatio));
}

PixelReservation::PixelReservation(std::int64_t width, std::int64_t height) {
  check_size(width, height);
  pixels_ = width * height;
  const std::lock_guard queue_lock(queue_mutex);  // keeps small images from starving a large one
  std::unique_lock lock(budget_mutex);
  released.wait(lock, [&] { return free_pixels >= pixels_; });
  free_pixels -= pixels_;
}

PixelReservation::~PixelReservation() {
  const std::lock_guard lock(budget_mutex);
  free_pixels += pixels_;
  released.notify_one();
}

}  // namespace a4d
