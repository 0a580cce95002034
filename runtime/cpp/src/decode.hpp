// Decodes JPEG, PNG or WebP bytes to upright 8-bit RGB, as runtime/a4d/image/decode.py does.
#pragma once

#include <optional>
#include <string_view>

#include "a4d/detector.hpp"
#include "limits.hpp"

namespace a4d {

struct Decoded {
  std::unique_ptr<PixelReservation> reservation;
  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> alpha;    // empty if the file has no transparency data
  std::vector<std::uint8_t> clipped;  // a second reading of 16-bit grey, as RGB; otherwise empty
  std::ptrdiff_t width = 0, height = 0;
  std::string exif, xmp;  // exif starts at its TIFF header

  // Refuses an image that exceeds the limits, before anything is allocated for it.
  void reserve_pixels(std::ptrdiff_t new_width, std::ptrdiff_t new_height) {
    reservation = std::make_unique<PixelReservation>(new_width, new_height);
    width = new_width;
    height = new_height;
  }
  // Moves the fourth channel of RGBA `pixels` to `alpha`.
  void split_alpha();
  Image as_image() const { return {pixels.data(), width, height, width * 3}; }
};

Decoded decode_bytes(std::string_view bytes);
Decoded decode_file(const std::filesystem::path& path);

Decoded decode_jpeg(std::string_view bytes);
Decoded decode_png(std::string_view bytes);
Decoded decode_webp(std::string_view bytes);

}  // namespace a4d
