// The stated limits on one image, and the bound on decoded pixels across all threads.
#pragma once

#include <cstdint>

namespace a4d {

void check_bytes(std::uintmax_t count);
void check_size(std::int64_t width, std::int64_t height);

// Checks an image's size, then waits until concurrent decodes have released enough of the pixel budget.
class PixelReservation {
 public:
  PixelReservation(std::int64_t width, std::int64_t height);
  PixelReservation(const PixelReservation&) = delete;
  PixelReservation& operator=(const PixelReservation&) = delete;
  ~PixelReservation();

 private:
  std::int64_t pixels_;
};

}  // namespace a4d
