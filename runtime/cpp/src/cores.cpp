#include "cores.hpp"

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>
#ifdef __linux__
#include <sched.h>
#endif

namespace a4d {

int count_available_cores(const std::filesystem::path& membership, const std::filesystem::path& root) {
  long long count = std::max(std::thread::hardware_concurrency(), 1u);
#ifdef __linux__
  if (cpu_set_t mask; sched_getaffinity(0, sizeof mask, &mask) == 0) count = CPU_COUNT(&mask);
#endif
  std::ifstream lines(membership);
  for (std::string id, controllers, group;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, group);) {
    const bool is_v1 = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!is_v1 && !controllers.empty()) continue;
    for (auto path = std::filesystem::path(group).relative_path();; path = path.parent_path()) {
      long long quota = 0, period = 0;
      if (is_v1) {
        std::ifstream(root / "cpu" / path / "cpu.cfs_quota_us") >> quota;
        std::ifstream(root / "cpu" / path / "cpu.cfs_period_us") >> period;
      } else {
        std::ifstream(root / path / "cpu.max") >> quota >> period;
      }
      if (quota > 0 && period > 0) count = std::min(count, (quota + period - 1) / period);
      if (path.empty()) break;
    }
  }
  return static_cast<int>(count);
}

}  // namespace a4d
