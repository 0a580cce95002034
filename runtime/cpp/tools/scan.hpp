// Expands paths to image files. A path that cannot be examined is kept, so that it gets an error row.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>
#include <vector>

#include "image_types.hpp"

struct Scan {
  std::vector<std::filesystem::path> paths;
  std::size_t skipped_count = 0;
};

inline bool may_be_image(const std::filesystem::path& path) {
  static const std::regex suffixes(kImageSuffixes, std::regex::icase), signatures(kImageSignatures);
  if (std::regex_match(path.extension().string(), suffixes)) return true;
  if (std::error_code ignored; std::filesystem::is_other(path, ignored)) return false;
  std::ifstream file(path, std::ios::binary);
  char start[132];
  file.read(start, sizeof start);
  return !file.is_open() ||
         std::regex_search(start, start + file.gcount(), signatures, std::regex_constants::match_continuous);
}

inline void visit_path(const std::filesystem::path& path, bool named, std::set<std::filesystem::path>& visited,
                       Scan& scan) try {
  if (std::filesystem::is_directory(path)) {
    if (!visited.insert(std::filesystem::canonical(path)).second) return;
    for (const auto& child : std::set<std::filesystem::path>(std::filesystem::directory_iterator(path), {}))
      visit_path(child, false, visited, scan);
  } else if (named || may_be_image(path)) {
    scan.paths.push_back(path);
  } else {
    ++scan.skipped_count;
  }
} catch (const std::filesystem::filesystem_error&) {
  scan.paths.push_back(path);
}

inline Scan find_images(const std::vector<std::filesystem::path>& paths) {
  Scan scan;
  for (const auto& path : paths) {
    std::set<std::filesystem::path> visited;
    visit_path(path, true, visited, scan);
  }
  return scan;
}
