#include <webp/decode.h>
#include <webp/demux.h>

#include "decode.hpp"

namespace a4d {
namespace {

std::string read_chunk(const WebPDemuxer* demuxer, const char* name) {
  WebPChunkIterator chunk;
  if (!demuxer || !WebPDemuxGetChunk(demuxer, name, 1, &chunk)) return {};
  std::string content(chunk.chunk.bytes, chunk.chunk.bytes + chunk.chunk.size);
  WebPDemuxReleaseChunkIterator(&chunk);
  return content;
}

}  // namespace

Decoded decode_webp(std::string_view bytes) {
  const WebPData data{reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
  WebPBitstreamFeatures features;
  if (WebPGetFeatures(data.bytes, data.size, &features) != VP8_STATUS_OK)
    throw ImageError("cannot read it: its WebP header is corrupt or truncated");
  // Scoring only the first frame would leave the others unscored.
  if (features.has_animation) throw ImageError("an animated WebP needs a4d's Python runtime");
  Decoded image;
  image.reserve_pixels(features.width, features.height);
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> demuxer(WebPDemux(&data), WebPDemuxDelete);
  const int stride = features.width * (features.has_alpha ? 4 : 3);
  image.pixels.resize(static_cast<std::size_t>(stride) * features.height);
  const auto decode = features.has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
  if (!demuxer || !decode(data.bytes, data.size, image.pixels.data(), image.pixels.size(), stride))
    throw ImageError("cannot read it: the image is corrupt or truncated");
  if (features.has_alpha) image.split_alpha();
  image.xmp = read_chunk(demuxer.get(), "XMP ");
  image.exif = read_chunk(demuxer.get(), "EXIF");
  if (image.exif.rfind("Exif", 0) == 0) image.exif.erase(0, 6);
  return image;
}

}  // namespace a4d
