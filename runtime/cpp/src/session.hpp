// A detector file in ONNX Runtime. It passes a self-test before it scores any image.
#pragma once

#include <onnxruntime_cxx_api.h>

#include "a4d/detector.hpp"
#include "views.hpp"

namespace a4d {

// A plain session on the requested backend. `cache_key` separates the TensorRT engines of different files.
Ort::Session open_session(const std::filesystem::path& file, const Options& options, const std::string& cache_key = "");

struct ViewScore {
  Result result;
  float tail_p_value;
};

class Session {
 public:
  Session(const std::filesystem::path& file, const Options& options);

  const Preprocessing& preprocessing() const { return preprocessing_; }
  // Whether many images are scored fastest with each on the thread that decoded it.
  bool scores_on_each_thread() const { return static_cast<bool>(single_thread_session_); }
  // Views of equal height run as one batch. `on_calling_thread` requires scores_on_each_thread().
  std::vector<ViewScore> score_views(const std::vector<View*>& views, bool on_calling_thread = false);
  // Returns the outcome of an image from the scores of all its views.
  Outcome combine_views(const std::vector<ViewScore>& scores, std::size_t distinct_count) const;

 private:
  std::vector<Ort::Value> run_graph(Ort::Session& session, std::uint8_t* pixels, std::size_t count,
                                    std::size_t view_bytes, const std::vector<const char*>& outputs);
  std::string get_property(const std::string& name) const;
  template <class Value>
  Value parse_property(const std::string& name) const;
  void override_false_alarm(double rate);
  void run_self_test(Ort::Session& session);

  Ort::Session session_{nullptr}, single_thread_session_{nullptr};
  Preprocessing preprocessing_;
  bool has_per_file_rate_ = false;
  double false_alarm_ = 0, calibration_count_ = 0;
  std::optional<double> alarm_rank_;  // set if Options::false_alarm overrides the graph's verdict
  std::size_t max_batch_bytes_ = 0;
};

}  // namespace a4d
