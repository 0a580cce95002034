// a4d-score MODEL PATH... [--false-alarm RATE]: the JSON lines of `a4d score --format jsonl`, from C++.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>

#include "a4d/detector.hpp"
#include "scan.hpp"

namespace {

constexpr std::ptrdiff_t kFilesPerCall = 128;

// Removes float32's representation error from the last digits, as Python does.
double round_to_digits(float value, int digits) {
  char text[32];
  std::snprintf(text, sizeof text, "%.*g", digits, value);
  return std::atof(text);
}

std::string encode_json(const nlohmann::json& value) { return value.dump(-1, ' ', true); }

// A byte that is not UTF-8 becomes the lone surrogate that Python gives it, so that no name is lost.
std::string encode_json_string(const std::string& bytes) {
  std::string text;
  for (std::size_t offset = 0, length; offset < bytes.size(); offset += length) {
    const auto lead = static_cast<unsigned char>(bytes[offset]);
    length = lead < 0xc0 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    try {
      const std::string quoted = encode_json(bytes.substr(offset, length));
      text += quoted.substr(1, quoted.size() - 2);
    } catch (const nlohmann::json::type_error&) {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\udc%02x", lead);
      text += escape;
      length = 1;
    }
  }
  return '"' + text + '"';
}

void print_row(const std::filesystem::path& path, const a4d::Outcome& outcome) {
  std::cout << R"({"path": )" << encode_json_string(path.string());
  if (outcome.ok()) {
    const a4d::Result result = outcome.result();
    std::cout << R"(, "status": "ok", "score": )" << encode_json(round_to_digits(result.score, 7)) << R"(, "p_value": )"
              << encode_json(round_to_digits(result.p_value, 6)) << R"(, "adversarial": )"
              << encode_json(result.adversarial);
  } else {
    std::cout << R"(, "status": "error", "error": )" << encode_json_string(outcome.error());
  }
  std::cout << '}' << std::endl;
}

}  // namespace

int main(int count, char** arguments) try {
  a4d::Options options;
  std::vector<std::filesystem::path> paths;
  for (int index = 1; index < count; ++index) {
    if (std::string_view(arguments[index]) != "--false-alarm") {
      paths.emplace_back(arguments[index]);
    } else if (char* end = nullptr;
               ++index == count || (options.false_alarm = std::strtod(arguments[index], &end), *end)) {
      throw a4d::Error("--false-alarm takes a number, such as 0.01");
    }
  }
  if (paths.size() < 2) throw a4d::Error("usage: a4d-score MODEL PATH... [--false-alarm RATE]");
  const Scan scan = find_images({paths.begin() + 1, paths.end()});
  if (scan.skipped_count) std::cerr << "skipped " << scan.skipped_count << " files that are not images\n";
  if (scan.paths.empty()) throw a4d::Error("no images found");
  const a4d::Detector detector(paths[0], options);
  bool failed = false;
  for (auto path = scan.paths.begin(); path != scan.paths.end();) {
    for (const a4d::Outcome& outcome :
         detector.score_files({path, path + std::min(kFilesPerCall, scan.paths.end() - path)})) {
      print_row(*path++, outcome);
      failed |= !outcome.ok();
    }
  }
  if (!std::cout) throw a4d::Error("cannot write the rows");
  return failed;
} catch (const std::exception& error) {
  std::cerr << "a4d-score: " << error.what() << '\n';
  return 2;
}
