// a4d-test MODEL DIRECTORY: checks the library against the reference vectors that tests/cpp writes from Python.
// For each image NAME, NAME.squash and NAME.crop hold all the views that Python scores, concatenated.
#include <cmath>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <random>

#include "a4d/detector.hpp"
#include "cores.hpp"
#include "decode.hpp"
#include "views.hpp"

namespace {

namespace fs = std::filesystem;
using Bytes = std::vector<std::uint8_t>;

int passed = 0, failed = 0;

void expect(bool condition, const std::string& description) {
  ++(condition ? passed : failed);
  if (!condition) std::cerr << "FAILED: " << description << '\n';
}

template <class Exception, class Call>
bool throws(Call call) try {
  call();
  return false;
} catch (const Exception&) {
  return true;
}

bool are_close(const a4d::Result& one, const a4d::Result& other) { return std::abs(one.score - other.score) < 1e-4; }

Bytes read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void test_views_match_python(const fs::path& image) {
  const a4d::Decoded decoded = a4d::decode_file(image);
  for (const auto& [mode, suffix] : {std::pair{a4d::ResizeMode::squash, ".squash"}, {a4d::ResizeMode::crop, ".crop"}}) {
    Bytes pixels;
    for (const auto resizer : {a4d::Resizer::box, a4d::Resizer::fixed_point, a4d::Resizer::pillow}) {
      const bool crops = resizer == a4d::Resizer::box;
      for (const a4d::View& view : a4d::make_views(decoded, {mode, crops, crops, resizer}))
        pixels.insert(pixels.end(), view.begin(), view.end());
    }
    expect(pixels == read_file(image.string() + suffix), "views match Python's: " + image.filename().string() + suffix);
  }
}

void test_layout_does_not_change_score(const a4d::Detector& detector, int width, int height) {
  const int stride = width * 3 + 7;
  Bytes rgb(width * height * 3), padded_bottom_up_bgr(stride * height);
  std::minstd_rand random(width);
  for (int y = 0; y < height; ++y)
    for (int x = 0; x < width * 3; ++x)
      rgb[y * width * 3 + x] = padded_bottom_up_bgr[(height - 1 - y) * stride + x / 3 * 3 + 2 - x % 3] =
          static_cast<std::uint8_t>(60 * (x % 3) + y % 50 + random() % 4);
  const a4d::Image other{&padded_bottom_up_bgr[(height - 1) * stride], width, height, -stride, a4d::Order::bgr};
  expect(detector.score({rgb.data(), width, height, width * 3}).score == detector.score(other).score,
         "stride and order");
}

void test_bad_image_does_not_affect_batch(const a4d::Detector& detector) {
  const Bytes grey(300 * 300 * 3, 128);
  const a4d::Image good{grey.data(), 300, 300, 900};
  for (const a4d::Image& bad : {a4d::Image{nullptr, 8, 8, 24},
                                {grey.data(), 0, 8, 24},
                                {grey.data(), 8, 8, 23},
                                {grey.data(), 201, 1, 603},
                                {grey.data(), 20000, 20000, 60000}}) {
    const auto outcomes = detector.score_many({bad, good, bad});
    expect(throws<a4d::ImageError>([&] { outcomes[0].result(); }) && !outcomes[2].ok(), "a bad image has no verdict");
    expect(are_close(outcomes[1].result(), detector.score(good)), "its neighbour is scored as usual");
  }
}

void test_threads_agree(const a4d::Detector& detector, const std::vector<fs::path>& images) {
  std::vector<std::future<std::vector<a4d::Outcome>>> runs;
  for (int thread = 0; thread < 4; ++thread)
    runs.push_back(std::async(std::launch::async, [&] { return detector.score_files(images); }));
  std::vector<a4d::Result> alone;
  for (const fs::path& image : images) alone.push_back(detector.score_file(image));
  for (auto& run : runs) {
    const auto outcomes = run.get();
    const auto same = [](const a4d::Result& one, const a4d::Outcome& other) { return are_close(one, other.result()); };
    expect(std::equal(alone.begin(), alone.end(), outcomes.begin(), outcomes.end(), same), "threads and batches agree");
  }
}

void test_cpu_quota_limits_threads(const fs::path& directory) {
  fs::create_directories(directory / "service" / "worker");
  std::ofstream(directory / "membership") << "0::/service/worker\n";
  std::ofstream(directory / "service" / "worker" / "cpu.max") << "max 100000\n";
  const int unlimited = a4d::count_available_cores(directory / "membership", directory);
  expect(unlimited == a4d::count_available_cores(directory / "none", directory), "no quota");
  std::ofstream(directory / "service" / "cpu.max") << "50000 100000\n";
  expect(a4d::count_available_cores(directory / "membership", directory) == 1, "an ancestor's quota applies");
}

// The sanitizers check the mutations: each must decode or throw ImageError.
void test_corrupt_files_are_handled(const a4d::Detector& detector, const fs::path& image) {
  const Bytes whole = read_file(image);
  expect(throws<a4d::ImageError>([&] { detector.score_encoded(whole.data(), whole.size() * 2 / 3); }),
         "a truncated image is an error: " + image.filename().string());
  std::minstd_rand random(1);
  for (int attempt = 0; attempt < 20 && whole.size() < 20000; ++attempt) {
    std::string mutated(whole.begin(), whole.end());
    for (int flip = 0; flip < 3; ++flip) mutated[random() % mutated.size()] = static_cast<char>(random());
    throws<a4d::ImageError>([&] { a4d::decode_bytes(mutated); });
  }
}

}  // namespace

// ONNX Runtime's CPU detection keeps two small tables for the life of the process.
extern "C" const char* __lsan_default_suppressions() { return "leak:cpuinfo_"; }

int main(int count, char** arguments) {
  if (count != 3) return 2;
  std::vector<fs::path> images;
  for (const fs::path& path : fs::directory_iterator(arguments[2]))
    if (fs::exists(path.string() + ".squash")) images.push_back(path);
  expect(!images.empty(), "there are reference vectors");

  const a4d::Detector detector(arguments[1]);
  for (const fs::path& image : images) {
    test_views_match_python(image);
    test_corrupt_files_are_handled(detector, image);
  }
  test_layout_does_not_change_score(detector, 224, 224);
  test_layout_does_not_change_score(detector, 301, 97);
  test_layout_does_not_change_score(detector, 31, 500);
  test_bad_image_does_not_affect_batch(detector);
  test_threads_agree(detector, {images.begin(), images.begin() + std::min<std::size_t>(images.size(), 24)});
  test_cpu_quota_limits_threads(fs::path(arguments[2]) / "cgroup");
  expect(throws<a4d::Error>([&] { a4d::Detector{images[0]}; }), "a foreign detector file is an error");
  for (const a4d::Backend gpu : {a4d::Backend::cuda, a4d::Backend::tensorrt}) {
    a4d::Options options;
    options.backend = gpu;
    options.device = 4096;
    expect(throws<a4d::Error>([&] { a4d::Detector(arguments[1], options); }),
           "a missing GPU is an error, not a fallback");
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed > 0;
}
