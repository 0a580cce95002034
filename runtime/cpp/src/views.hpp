// The views of an image: the graph's inputs, byte for byte as runtime/a4d/image/views.py makes them.
#pragma once

#include "a4d/detector.hpp"
#include "decode.hpp"
#include "resize.hpp"

namespace a4d {

// How a detector file's views are made.
struct Preprocessing {
  ResizeMode resize = ResizeMode::squash;
  bool crops = false;
  bool composites = false;  // whether an image with transparency is also viewed over white and over black
  Resizer resizer = Resizer::pillow;
};

// The resized image, followed by any strips of crops. Each row has kRowBytes bytes.
using View = std::vector<std::uint8_t>;

// `alpha` is empty, or has one byte for each pixel of `image`.
std::vector<View> make_views(const Image& image, const std::vector<std::uint8_t>& alpha,
                             const Preprocessing& preprocessing);
std::vector<View> make_views(const Decoded& image, const Preprocessing& preprocessing);

// Near-identical views count once, as in runtime/a4d/pipeline/distinct_views.py.
std::size_t count_distinct_views(const std::vector<View>& views);

}  // namespace a4d
