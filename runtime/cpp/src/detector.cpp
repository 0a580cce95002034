#include "a4d/detector.hpp"

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <utility>

#include "cores.hpp"
#include "decode.hpp"
#include "session.hpp"
#include "views.hpp"

namespace a4d {

struct Detector::State {
  // Returns the views of one input, or throws ImageError.
  using Loader = std::function<std::vector<View>(std::size_t index)>;

  struct LoadedImage {
    std::vector<View> views;  // empty if it is unreadable
    std::string error;
    std::optional<Outcome> outcome;  // set once it is scored
  };

  State(const std::filesystem::path& file, const Options& options)
      : session(file, options),
        batch_size(options.batch_size),
        thread_count(options.threads ? options.threads : count_available_cores()) {}

  std::vector<Outcome> score_all(std::size_t count, const Loader& load) {
    std::vector<Outcome> outcomes;
    // Images that are scored as they load are not kept, so they need no batches.
    const bool scores_on_load = count > 1 && session.scores_on_each_thread();
    const std::size_t step = scores_on_load ? count : batch_size;
    for (std::size_t start = 0; start < count; start += step) {
      auto images = load_batch(start, std::min(step, count - start), load, scores_on_load);
      if (!scores_on_load) score_loaded(images.data(), images.size(), false);
      for (const LoadedImage& image : images) outcomes.push_back(*image.outcome);
    }
    return outcomes;
  }

  void score_loaded(LoadedImage* images, std::size_t count, bool on_calling_thread) {
    std::vector<View*> views;
    for (LoadedImage* image = images; image != images + count; ++image)
      for (View& view : image->views) views.push_back(&view);
    const auto scores = session.score_views(views, on_calling_thread);
    auto next = scores.begin();
    for (LoadedImage* image = images; image != images + count; ++image) {
      const auto first = std::exchange(next, next + image->views.size());
      image->outcome = image->views.empty() ? Outcome(image->error)
                                            : session.combine_views({first, next}, count_distinct_views(image->views));
      image->views.clear();
    }
  }

  std::vector<LoadedImage> load_batch(std::size_t start, std::size_t count, const Loader& load, bool scores_on_load) {
    std::vector<LoadedImage> images(count);
    std::atomic<std::size_t> next_index{0};
    const auto load_remaining = [&] {
      for (std::size_t index; (index = next_index++) < count;) {
        try {
          images[index].views = load(start + index);
        } catch (const ImageError& error) {
          images[index].error = error.what();
        }
        if (scores_on_load) score_loaded(&images[index], 1, true);
      }
    };
    std::vector<std::future<void>> workers;
    while (workers.size() + 1 < std::min(thread_count, count))
      workers.push_back(std::async(std::launch::async, load_remaining));
    load_remaining();
    for (auto& worker : workers) worker.get();
    return images;
  }

  Session session;
  const std::size_t batch_size, thread_count;
};

Detector::Detector(const std::filesystem::path& file, const Options& options) {
  if (options.batch_size < 1 || options.threads < 0)
    throw Error("batch_size must be at least 1, and threads at least 0");
  state_ = std::make_unique<State>(file, options);
}

Detector::Detector(Detector&&) noexcept = default;
Detector& Detector::operator=(Detector&&) noexcept = default;
Detector::~Detector() = default;

Result Detector::score(const Image& image) const { return score_many({image})[0].result(); }

Result Detector::score_file(const std::filesystem::path& path) const { return score_files({path})[0].result(); }

Result Detector::score_encoded(const std::uint8_t* bytes, std::size_t size) const {
  const auto load = [&](std::size_t) {
    return make_views(decode_bytes({reinterpret_cast<const char*>(bytes), size}), state_->session.preprocessing());
  };
  return state_->score_all(1, load)[0].result();
}

std::vector<Outcome> Detector::score_many(const std::vector<Image>& images) const {
  const auto load = [&](std::size_t index) { return make_views(images[index], {}, state_->session.preprocessing()); };
  return state_->score_all(images.size(), load);
}

std::vector<Outcome> Detector::score_files(const std::vector<std::filesystem::path>& paths) const {
  const auto load = [&](std::size_t index) {
    return make_views(decode_file(paths[index]), state_->session.preprocessing());
  };
  return state_->score_all(paths.size(), load);
}

}  // namespace a4d
