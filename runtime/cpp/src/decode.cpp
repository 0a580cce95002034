#include "decode.hpp"

#include <libexif/exif-data.h>

#include <cstring>
#include <fstream>

namespace a4d {
namespace {

bool starts_with(std::string_view bytes, std::string_view prefix) { return bytes.substr(0, prefix.size()) == prefix; }

int read_orientation(const Decoded& image) {
  if (!image.exif.empty()) {
    const std::string block = std::string("Exif\0\0", 6) + image.exif;
    const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
    exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);  // it would add default tags
    exif_data_load_data(data.get(), reinterpret_cast<const unsigned char*>(block.data()),
                        static_cast<unsigned>(block.size()));
    const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    const ExifByteOrder order = exif_data_get_byte_order(data.get());
    if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) return exif_get_short(entry->data, order);
    if (entry && entry->format == EXIF_FORMAT_LONG && entry->size >= 4)
      return static_cast<int>(exif_get_long(entry->data, order));
  }
  for (const std::string_view tag : {"tiff:Orientation=\"", "tiff:Orientation>"})
    if (const auto offset = image.xmp.find(tag); offset != std::string::npos)
      return image.xmp[offset + tag.size()] - '0';
  return 1;
}

void apply_orientation(Decoded& image) {
  const int orientation = read_orientation(image);
  if (orientation < 2 || orientation > 8) return;
  const bool mirrored = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool flipped = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  // Offsets in pixels: of the upright image's first pixel, and to the next column and row.
  const std::ptrdiff_t origin = (mirrored ? image.width - 1 : 0) + (flipped ? image.height - 1 : 0) * image.width;
  std::ptrdiff_t column_step = mirrored ? -1 : 1, row_step = flipped ? -image.width : image.width;
  if (orientation > 4) {
    std::swap(column_step, row_step);
    std::swap(image.width, image.height);
  }
  const auto reorder_plane = [&](std::vector<std::uint8_t>& plane, auto channel_count) {
    std::vector<std::uint8_t> upright(plane.size());
    for (std::ptrdiff_t y = 0; y < image.height; ++y)
      for (std::ptrdiff_t x = 0; x < image.width; ++x)
        std::memcpy(&upright[channel_count * (y * image.width + x)],
                    &plane[channel_count * (origin + y * row_step + x * column_step)], channel_count);
    plane = std::move(upright);
  };
  reorder_plane(image.pixels, std::integral_constant<int, 3>());
  if (!image.clipped.empty()) reorder_plane(image.clipped, std::integral_constant<int, 3>());
  if (!image.alpha.empty()) reorder_plane(image.alpha, std::integral_constant<int, 1>());
}

}  // namespace

void Decoded::split_alpha() {
  alpha.resize(pixels.size() / 4);
  for (std::size_t index = 0; index < alpha.size(); ++index) {
    alpha[index] = pixels[4 * index + 3];
    std::memmove(&pixels[3 * index], &pixels[4 * index], 3);
  }
  pixels.resize(3 * alpha.size());
}

Decoded decode_bytes(std::string_view bytes) {
  check_bytes(bytes.size());
  const bool is_webp = starts_with(bytes, "RIFF") && bytes.size() >= 12 && bytes.substr(8, 4) == "WEBP";
  Decoded image = starts_with(bytes, "\xff\xd8\xff") ? decode_jpeg(bytes)
                  : starts_with(bytes, "\x89PNG")    ? decode_png(bytes)
                  : is_webp ? decode_webp(bytes)
                            : throw ImageError("not an image that a4d reads (JPEG, PNG, WebP)");
  apply_orientation(image);
  return image;
}

Decoded decode_file(const std::filesystem::path& path) {
  std::error_code failure;
  const std::uintmax_t size = std::filesystem::file_size(path, failure);  // fails unless it is a regular file
  if (failure) throw ImageError("cannot read it: " + failure.message());
  check_bytes(size);
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size)))
    throw ImageError("cannot read it");
  return decode_bytes(bytes);
}

}  // namespace a4d
