#include "session.hpp"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "cores.hpp"

namespace a4d {
namespace {

constexpr int kFormatVersion = 3;
constexpr int kReferenceTileSize = 32;
constexpr int kChecksumDigits = 8;

Ort::Env& get_environment() {
  // Never destroyed: a Detector with static storage may outlive every other static object.
  static Ort::Env* const shared = [] {
#ifndef _WIN32
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);  // official builds report usage over HTTPS unless this is set first
#endif
    auto* created = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "a4d");
    created->DisableTelemetryEvents();
    return created;
  }();
  return *shared;
}

// Returns the file's last bytes if they are the CRC-32 of the rest, as in an intact detector file.
std::optional<std::string> read_valid_checksum(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::vector<char> chunk(1 << 18);
  uLong crc = crc32(0, nullptr, 0);
  for (auto remaining = static_cast<std::streamsize>(std::filesystem::file_size(file)) - kChecksumDigits;
       remaining > 0;) {
    if (!stream.read(chunk.data(), std::min<std::streamsize>(remaining, chunk.size()))) return std::nullopt;
    crc = crc32(crc, reinterpret_cast<const Bytef*>(chunk.data()), static_cast<uInt>(stream.gcount()));
    remaining -= stream.gcount();
  }
  std::string stored(kChecksumDigits, '\0');
  char actual[kChecksumDigits + 1];
  std::snprintf(actual, sizeof actual, "%08x", static_cast<unsigned>(crc));
  return stream.read(stored.data(), kChecksumDigits) && stored == actual ? std::optional(stored) : std::nullopt;
}

void require_provider(const std::string& name) {
  const auto available = Ort::GetAvailableProviders();
  if (std::find(available.begin(), available.end(), name) == available.end())
    throw Error("this build of ONNX Runtime has no " + name + "; link a GPU build of it");
}

}  // namespace

Ort::Session open_session(const std::filesystem::path& file, const Options& options, const std::string& cache_key) {
  Ort::Env& env = get_environment();
  Ort::SessionOptions settings;
  settings.SetIntraOpNumThreads(options.threads ? options.threads : count_available_cores());
  settings.AddConfigEntry("session.force_spinning_stop", "1");  // between runs, the host needs the cores
  const std::string device = std::to_string(options.device);
  if (options.backend == Backend::tensorrt) {
    require_provider("TensorrtExecutionProvider");
    // ONNX Runtime does not notice that a cached engine has other weights, so each file gets its own directory.
    const auto root =
        options.engine_cache.empty() ? std::filesystem::absolute(file).parent_path() : options.engine_cache;
    const auto cache = root / ("a4d-engines-" + cache_key + "-" + std::to_string(options.batch_size));
    std::filesystem::create_directories(cache);
    // No trt_fp16_enable: it would lower the residual filters and the head too. An fp16 file's types decide.
    // No explicit profile either: views differ in height, and the provider extends its own to the shapes it sees.
    Ort::TensorRTProviderOptions tensorrt;
    tensorrt.Update(
        {{"device_id", device}, {"trt_engine_cache_enable", "1"}, {"trt_engine_cache_path", cache.string()}});
    settings.AppendExecutionProvider_TensorRT_V2(*tensorrt);
  }
  if (options.backend != Backend::cpu) {
    require_provider("CUDAExecutionProvider");
    Ort::CUDAProviderOptions cuda;
    cuda.Update({{"device_id", device}, {"use_tf32", "0"}, {"cudnn_conv_algo_search", "HEURISTIC"}});
    settings.AppendExecutionProvider_CUDA_V2(*cuda);
    settings.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  }
  return Ort::Session(env, file.c_str(), settings);
}

template <class Value>
Value Session::parse_property(const std::string& name) const {
  return nlohmann::json::parse(get_property(name)).get<Value>();
}

Session::Session(const std::filesystem::path& file, const Options& options) try {
  const auto checksum = read_valid_checksum(file);
  if (!checksum) throw Error("truncated, corrupt, newer than this a4d, or not an a4d detector file");
  session_ = open_session(file, options, *checksum);
  const int version = parse_property<int>("format_version");
  if (version > kFormatVersion)
    throw Error("format_version=" + std::to_string(version) + " is newer than this library supports; upgrade a4d");
  const std::string method = get_property("method");
  has_per_file_rate_ = version >= 2;
  preprocessing_.resize = get_property("resize") == "crop" ? ResizeMode::crop : ResizeMode::squash;
  preprocessing_.crops = version >= 2 && method != "paper";
  if (version == 2 && preprocessing_.crops) preprocessing_.resizer = Resizer::fixed_point;
  if (version >= 3 && method == "fast") preprocessing_.resizer = Resizer::box;
  preprocessing_.composites = has_per_file_rate_;
  false_alarm_ = parse_property<double>("false_alarm");
  calibration_count_ = parse_property<double>("calibration_count");
  if (options.false_alarm) override_false_alarm(*options.false_alarm);
  // On a CPU, the residual network alone is fastest while its activations fit in cache.
  const bool is_small_on_cpu = method == "fast" && options.backend == Backend::cpu;
  max_batch_bytes_ = kResizedBytes * (is_small_on_cpu ? 4 : 32);
  run_self_test(session_);
  if (is_small_on_cpu) {
    Options single_thread = options;
    single_thread.threads = 1;
    run_self_test(single_thread_session_ = open_session(file, single_thread));
  }
} catch (const std::filesystem::filesystem_error& error) {
  throw Error(error.path1().string() + ": " + error.code().message());
} catch (const std::exception& error) {
  const std::string message = error.what();
  throw Error(file.string() + ": " + message.substr(0, message.find('\n')));
}

std::vector<ViewScore> Session::score_views(const std::vector<View*>& views, bool on_calling_thread) {
  Ort::Session& session = on_calling_thread ? single_thread_session_ : session_;
  std::map<std::size_t, std::vector<std::size_t>> indices_by_size;
  for (std::size_t index = 0; index < views.size(); ++index) indices_by_size[views[index]->size()].push_back(index);
  std::vector<const char*> names = {"score", "p_value", "adversarial"};
  if (has_per_file_rate_) names.push_back("tail_p_value");
  std::vector<ViewScore> scores(views.size());
  View batch;
  for (const auto& [view_bytes, indices] : indices_by_size) {
    const std::size_t batch_size = std::max<std::size_t>(max_batch_bytes_ / view_bytes, 1);
    for (std::size_t start = 0; start < indices.size(); start += batch_size) {
      const std::size_t count = std::min(batch_size, indices.size() - start);
      batch.clear();
      for (std::size_t row = 0; count > 1 && row < count; ++row)
        batch.insert(batch.end(), views[indices[start + row]]->begin(), views[indices[start + row]]->end());
      const auto outputs =
          run_graph(session, (count > 1 ? batch : *views[indices[start]]).data(), count, view_bytes, names);
      for (std::size_t row = 0; row < count; ++row) {
        Result result{outputs[0].GetTensorData<float>()[row], outputs[1].GetTensorData<float>()[row],
                      outputs[2].GetTensorData<bool>()[row]};
        if (alarm_rank_) result.adversarial = std::round(result.p_value * (calibration_count_ + 1)) <= *alarm_rank_;
        const float tail_p_value = has_per_file_rate_ ? outputs[3].GetTensorData<float>()[row] : result.p_value;
        scores[indices[start + row]] = {result, tail_p_value};
      }
    }
  }
  return scores;
}

Outcome Session::combine_views(const std::vector<ViewScore>& scores, std::size_t distinct_count) const {
  const ViewScore* highest = &scores.front();
  for (const ViewScore& view : scores) {
    if (!std::isfinite(view.result.score)) return Outcome("its score is not finite");
    if (view.result.score > highest->result.score) highest = &view;
  }
  if (distinct_count == 1 || !has_per_file_rate_) return Outcome(highest->result);
  // The Sidak correction: the probability that any of as many clean views scores as high.
  const double p_value =
      std::max(1 - std::pow(1.0 - highest->tail_p_value, distinct_count), 1 / (calibration_count_ + 1));
  return Outcome(Result{highest->result.score, static_cast<float>(p_value), p_value <= false_alarm_});
}

std::vector<Ort::Value> Session::run_graph(Ort::Session& session, std::uint8_t* pixels, std::size_t count,
                                           std::size_t view_bytes, const std::vector<const char*>& outputs) try {
  const std::int64_t shape[] = {static_cast<std::int64_t>(count), static_cast<std::int64_t>(view_bytes / kRowBytes),
                                kSize, 3};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor<std::uint8_t>(memory, pixels, count * view_bytes, shape, 4);
  const char* const name = "image";
  return session.Run(Ort::RunOptions{nullptr}, &name, &input, 1, outputs.data(), outputs.size());
} catch (const Ort::Exception& error) {
  throw Error(std::string("inference failed: ") + error.what());
}

std::string Session::get_property(const std::string& name) const {
  Ort::AllocatorWithDefaultOptions allocator;
  const auto value = session_.GetModelMetadata().LookupCustomMetadataMapAllocated(("a4d." + name).c_str(), allocator);
  if (!value) throw Error("not an a4d detector file: it has no " + name);
  return value.get();
}

void Session::override_false_alarm(double rate) {
  if (!(rate > 0 && rate < 1)) throw Error("false_alarm must be between 0 and 1, such as 0.01 for 1%");
  false_alarm_ = rate;
  alarm_rank_ = std::floor(rate * (calibration_count_ + 1) + 1e-9);
  if (*alarm_rank_ >= 1) return;
  std::ostringstream message;
  message << "false_alarm=" << rate << " needs at least " << std::fixed << std::setprecision(0)
          << std::ceil(1 / rate - 1e-9) - 1 << " clean images, and the calibration has " << calibration_count_;
  throw Error(message.str());
}

void Session::run_self_test(Ort::Session& session) {
  const std::string tile = get_property("reference_tile");
  std::vector<std::uint8_t> pixels(kResizedBytes);
  for (std::size_t offset = 0; offset < kResizedBytes; ++offset) {
    const std::size_t row = offset / (kSize * 3) % kReferenceTileSize, column = offset % (kReferenceTileSize * 3);
    pixels[offset] =
        static_cast<std::uint8_t>(std::stoi(tile.substr(2 * (row * kReferenceTileSize * 3 + column), 2), nullptr, 16));
  }
  std::vector<float> actual;
  for (const Ort::Value& output : run_graph(session, pixels.data(), 1, kResizedBytes, {"score", "heads"})) {
    const float* values = output.GetTensorData<float>();
    actual.insert(actual.end(), values, values + output.GetTensorTypeAndShapeInfo().GetElementCount());
  }
  const auto expected = parse_property<std::vector<double>>("reference_outputs"),
             tolerances = parse_property<std::vector<double>>("reference_tolerances");
  for (std::size_t index = 0; index < actual.size(); ++index)
    if (!(std::abs(actual[index] - expected.at(index)) <= tolerances.at(index)))
      throw Error("self-test failed: expected " + std::to_string(expected[index]) + ", got " +
                  std::to_string(actual[index]) + "; use another backend or precision");
}

}  // namespace a4d
