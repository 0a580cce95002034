// Scores images with an a4d detector file. docs/cpp.md is the manual.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace a4d {

// A bad detector file, or a backend that is missing or computes wrong results.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An image could not be scored. It must not be treated as clean.
struct ImageError : Error {
  using Error::Error;
};

enum class Order { rgb, bgr };

// The caller's pixels: three 8-bit channels, interleaved. `stride` is the bytes from one row to the
// next, and is negative for a bottom-up image.
struct Image {
  template <class Width, class Height, class Stride>
  Image(const std::uint8_t* pixels, Width width, Height height, Stride stride, Order order = Order::rgb)
      : pixels(pixels),
        width(static_cast<std::ptrdiff_t>(width)),
        height(static_cast<std::ptrdiff_t>(height)),
        stride(static_cast<std::ptrdiff_t>(stride)),
        order(order) {}

  const std::uint8_t* pixels;
  std::ptrdiff_t width, height, stride;
  Order order;
};

struct Result {
  float score;  // higher is more suspicious
  float p_value;
  bool adversarial;
};

// One image of many: its result, or why it has none.
class Outcome {
 public:
  explicit Outcome(Result result) : result_(result) {}
  explicit Outcome(std::string error) : error_(std::move(error)) {}

  bool ok() const { return result_.has_value(); }
  const std::string& error() const { return error_; }
  // Throws ImageError unless ok(), so that a failure cannot be read as a clean verdict.
  Result result() const { return ok() ? *result_ : throw ImageError(error_); }

 private:
  std::optional<Result> result_;
  std::string error_;
};

enum class Backend { cpu, cuda, tensorrt };

struct Options {
  Backend backend = Backend::cpu;  // runs or throws; never falls back
  int threads = 0;                 // 0 takes every available core
  int batch_size = 16;
  int device = 0;
  std::filesystem::path engine_cache;  // for tensorrt; by default, the detector file's directory
  std::optional<double> false_alarm;   // the fraction of clean images to flag; by default, the file's rate
};

// Any number of threads may share one Detector.
class Detector {
 public:
  explicit Detector(const std::filesystem::path& file, const Options& options = {});
  Detector(Detector&&) noexcept;
  Detector& operator=(Detector&&) noexcept;
  ~Detector();

  // These throw ImageError on a bad image. Files and encoded bytes are JPEG, PNG or WebP.
  Result score(const Image& image) const;
  Result score_file(const std::filesystem::path& path) const;
  Result score_encoded(const std::uint8_t* bytes, std::size_t size) const;

  // One outcome for each input, in order.
  std::vector<Outcome> score_many(const std::vector<Image>& images) const;
  std::vector<Outcome> score_files(const std::vector<std::filesystem::path>& paths) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace a4d
