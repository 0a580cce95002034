// a4d-bench MODEL [RUNS [IMAGE]]: the latency of Detector::score beside ONNX Runtime's own, interleaved.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>

#include "a4d/detector.hpp"
#include "session.hpp"

namespace {

template <class Call>
double measure_milliseconds(Call call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

void print_percentiles(const char* name, std::vector<double> times) {
  std::sort(times.begin(), times.end());
  const auto get_percentile = [&](double fraction) {
    return times[static_cast<std::size_t>(fraction * (times.size() - 1))];
  };
  std::printf("%-22s p50 %8.3f ms", name, get_percentile(0.5));
  if (times.size() >= 100) std::printf("   p95 %8.3f ms", get_percentile(0.95));
  if (times.size() >= 500) std::printf("   p99 %8.3f ms", get_percentile(0.99));
  std::printf("\n");
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 2) throw a4d::Error("usage: a4d-bench MODEL [RUNS [IMAGE]]");
  const int runs = std::max(count > 2 ? std::stoi(arguments[2]) : 1000, 1);
  const a4d::Detector detector(arguments[1]);
  Ort::Session bare = a4d::open_session(arguments[1], {});

  std::vector<std::uint8_t> pixels(1920 * 1080 * 3);
  std::generate(pixels.begin(), pixels.end(), std::minstd_rand());
  const std::int64_t shape[] = {1, a4d::kSize, a4d::kSize, 3};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor<std::uint8_t>(memory, pixels.data(), a4d::kResizedBytes, shape, 4);
  const char *input_name = "image", *outputs[] = {"score", "p_value", "adversarial"};

  std::vector<double> bare_times, library_times, overheads, frame_times;
  for (int run = 0; run < runs; ++run) {
    bare_times.push_back(
        measure_milliseconds([&] { bare.Run(Ort::RunOptions{nullptr}, &input_name, &input, 1, outputs, 3); }));
    library_times.push_back(
        measure_milliseconds([&] { detector.score({pixels.data(), a4d::kSize, a4d::kSize, a4d::kSize * 3}); }));
    overheads.push_back(library_times.back() - bare_times.back());
  }
  for (int run = 0; run <= runs / 10; ++run)
    frame_times.push_back(
        measure_milliseconds([&] { detector.score({pixels.data(), 1920, 1080, 1920 * 3, a4d::Order::bgr}); }));
  print_percentiles("ONNX Runtime alone", bare_times);
  print_percentiles("score, 224x224", library_times);
  print_percentiles("difference", overheads);
  print_percentiles("score, 1920x1080 BGR", frame_times);
  if (count > 3) {
    std::vector<double> file_times(runs);
    for (double& time : file_times) time = measure_milliseconds([&] { detector.score_file(arguments[3]); });
    print_percentiles("score, file", file_times);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "a4d-bench: %s\n", error.what());
  return 2;
}
