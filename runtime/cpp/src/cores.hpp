// The number of cores that this process may use, as runtime/a4d/cores.py counts them.
#pragma once

#include <filesystem>

namespace a4d {

int count_available_cores(const std::filesystem::path& membership = "/proc/self/cgroup",
                          const std::filesystem::path& root = "/sys/fs/cgroup");

}  // namespace a4d
