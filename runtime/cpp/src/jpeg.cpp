#include <csetjmp>
#include <cstdio>
// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
#include <jpeglib.h>

#include <jerror.h>

#include "decode.hpp"

namespace a4d {
namespace {

// libjpeg reports an error by longjmp, so every object with a destructor is here, outside read_image().
struct Reader {
  jpeg_decompress_struct jpeg{};
  jpeg_error_mgr errors{};
  std::jmp_buf jump_buffer{};
  char message[JMSG_LENGTH_MAX]{};
  Decoded image;
  ~Reader() { jpeg_destroy_decompress(&jpeg); }
};

[[noreturn]] void handle_error(j_common_ptr jpeg) {
  auto* reader = static_cast<Reader*>(jpeg->client_data);
  jpeg->err->format_message(jpeg, reader->message);
  std::longjmp(reader->jump_buffer, 1);
}

// libjpeg only warns about a truncated file, and fills the missing blocks with grey.
void fail_if_truncated(j_common_ptr jpeg, int) {
  if (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER) handle_error(jpeg);
}

void store_metadata(Reader& reader) {
  constexpr std::string_view kExif("Exif\0\0", 6), kXmp("http://ns.adobe.com/xap/1.0/");
  for (auto* marker = reader.jpeg.marker_list; marker; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.substr(0, kExif.size()) == kExif) reader.image.exif += data.substr(kExif.size());
    if (data.substr(0, kXmp.size()) == kXmp) reader.image.xmp = data;
  }
}

bool read_image(Reader& reader, std::string_view bytes) {
  jpeg_decompress_struct& jpeg = reader.jpeg;
  jpeg.err = jpeg_std_error(&reader.errors);
  jpeg.client_data = &reader;
  reader.errors.error_exit = handle_error;
  reader.errors.emit_message = fail_if_truncated;
  if (setjmp(reader.jump_buffer)) return false;
  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);
  reader.image.reserve_pixels(jpeg.image_width, jpeg.image_height);
  store_metadata(reader);
  jpeg.out_color_space = jpeg.num_components == 4 ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&jpeg);
  const std::size_t stride = std::size_t{jpeg.output_width} * jpeg.output_components;
  reader.image.pixels.resize(stride * jpeg.output_height);
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW row = &reader.image.pixels[stride * jpeg.output_scanline];
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_decompress(&jpeg);  // a file padded with zeros has no end marker
  return true;
}

// JPEG stores the inks inverted, so 255 is none.
void convert_cmyk_to_rgb(std::vector<std::uint8_t>& pixels) {
  std::size_t out = 0;
  for (std::size_t in = 0; in < pixels.size(); in += 4) {
    const int white = pixels[in + 3];
    for (int ink = 0; ink < 3; ++ink) pixels[out++] = static_cast<std::uint8_t>((pixels[in + ink] * white + 127) / 255);
  }
  pixels.resize(out);
}

}  // namespace

Decoded decode_jpeg(std::string_view bytes) {
  Reader reader;
  if (!read_image(reader, bytes)) throw ImageError(std::string("cannot read it: ") + reader.message);
  if (reader.jpeg.out_color_space == JCS_CMYK) convert_cmyk_to_rgb(reader.image.pixels);
  return std::move(reader.image);
}

}  // namespace a4d
