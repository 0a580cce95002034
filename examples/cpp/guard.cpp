#include <a4d/detector.hpp>
#include <iostream>

int main(int count, char** arguments) try {
  if (count != 3) throw a4d::Error("usage: guard MODEL IMAGE");
  a4d::Detector detector(arguments[1]);

  const int width = 640, height = 480, stride = width * 3;
  std::vector<std::uint8_t> frame(height * stride, 128);  // a camera frame, say
  a4d::Result result = detector.score({frame.data(), width, height, stride, a4d::Order::bgr});
  std::cout << "frame: " << (result.adversarial ? "adversarial" : "clean") << '\n';

  result = detector.score_file(arguments[2]);
  std::cout << "file: " << (result.adversarial ? "adversarial" : "clean") << '\n';
} catch (const a4d::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
