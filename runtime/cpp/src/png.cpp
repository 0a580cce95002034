#include <png.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <iterator>

#include "decode.hpp"

namespace a4d {
namespace {

// libpng reports an error by longjmp, so every object with a destructor is here, outside read_image().
struct Reader {
  png_structp png = nullptr;
  png_infop info = nullptr;
  std::string_view unread;
  std::string message;
  Decoded image;
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }
};

[[noreturn]] void handle_error(png_structp png, png_const_charp message) {
  static_cast<Reader*>(png_get_error_ptr(png))->message = message;
  png_longjmp(png, 1);
}

void read_bytes(png_structp png, png_bytep output, std::size_t count) {
  std::string_view& unread = static_cast<Reader*>(png_get_io_ptr(png))->unread;
  if (count > unread.size()) png_error(png, "the image is truncated");
  std::memcpy(output, unread.data(), count);
  unread.remove_prefix(count);
}

// Scoring only the first frame would leave the others unscored.
int refuse_animation(png_structp png, png_unknown_chunkp chunk) {
  if (std::memcmp(chunk->name, "acTL", 4) == 0) png_error(png, "an animated PNG needs a4d's Python runtime");
  return chunk->name[0] & 0x20 ? 1 : 0;  // skip ancillary chunks; libpng refuses unknown critical ones
}

// ImageMagick keeps EXIF in a text chunk: three lines of heading, then hexadecimal digits.
std::string parse_exif_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text.remove_prefix(text.find('\n') + 1);
  std::string digits, bytes;
  std::copy_if(text.begin(), text.end(), std::back_inserter(digits), [](unsigned char c) { return std::isxdigit(c); });
  for (std::size_t offset = 0; offset + 1 < digits.size(); offset += 2)
    bytes += static_cast<char>(std::stoi(digits.substr(offset, 2), nullptr, 16));
  return bytes.erase(0, bytes.rfind("Exif", 0) == 0 ? 6 : 0);
}

void store_metadata(Reader& reader) {
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(reader.png, reader.info, &size, &exif)) reader.image.exif.assign(exif, exif + size);
  png_textp texts = nullptr;
  for (int index = png_get_text(reader.png, reader.info, &texts, nullptr); index-- > 0;) {
    const std::string_view key = texts[index].key;
    if (key == "XML:com.adobe.xmp") reader.image.xmp = texts[index].text;
    if (key == "Raw profile type exif" && !exif) reader.image.exif = parse_exif_profile(texts[index].text);
  }
}

bool read_image(Reader& reader) {
  png_structp const png = reader.png;
  if (setjmp(png_jmpbuf(png))) return false;
  png_set_read_fn(png, &reader, read_bytes);
  png_set_read_user_chunk_fn(png, nullptr, refuse_animation);
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_ALWAYS, reinterpret_cast<png_const_bytep>("acTL"), 1);
  png_read_info(png, reader.info);
  reader.image.reserve_pixels(png_get_image_width(png, reader.info), png_get_image_height(png, reader.info));
  // As in Python: 16-bit grey has two readings, and the other 16-bit types keep their high byte.
  if (png_get_color_type(png, reader.info) != PNG_COLOR_TYPE_GRAY) png_set_strip_16(png);
  png_set_expand(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, reader.info);
  const std::size_t stride = png_get_rowbytes(png, reader.info);
  if (png_get_channels(png, reader.info) < 3) png_error(png, "it does not convert to RGB");
  reader.image.pixels.resize(stride * reader.image.height);
  for (int pass = 0; pass < passes; ++pass)
    for (std::ptrdiff_t row = 0; row < reader.image.height; ++row)
      png_read_row(png, &reader.image.pixels[row * stride], nullptr);
  png_read_end(png, reader.info);
  return true;
}

// Scales big-endian 16-bit samples to 8 bits. Pillow's convert("RGB") clips them instead, so that reading is kept too.
void convert_16bit_grey(Decoded& image, std::size_t channel_count) {
  const std::size_t sample_count = image.pixels.size() / 2;
  for (std::size_t index = 0; index < sample_count; ++index) {
    const int sample = image.pixels[2 * index] << 8 | image.pixels[2 * index + 1];
    image.pixels[index] = static_cast<std::uint8_t>((sample + 128) / 257);
    if (index % channel_count < 3) image.clipped.push_back(static_cast<std::uint8_t>(std::min(sample, 255)));
  }
  image.pixels.resize(sample_count);
  if (std::all_of(image.clipped.begin(), image.clipped.end(), [](std::uint8_t level) { return level == 255; }))
    image.clipped.clear();
}

}  // namespace

Decoded decode_png(std::string_view bytes) {
  Reader reader;
  reader.unread = bytes;
  reader.png =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, &reader, handle_error, [](png_structp, png_const_charp) {});
  if (!reader.png || !(reader.info = png_create_info_struct(reader.png))) throw Error("libpng could not start");
  if (!read_image(reader)) throw ImageError("cannot read it: " + reader.message);
  store_metadata(reader);
  const std::size_t channel_count = png_get_channels(reader.png, reader.info);
  if (png_get_bit_depth(reader.png, reader.info) == 16) convert_16bit_grey(reader.image, channel_count);
  if (channel_count == 4) reader.image.split_alpha();
  return std::move(reader.image);
}

}  // namespace a4d
