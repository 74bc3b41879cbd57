// CPU feature detection and kernel dispatch.
#include <cstdlib>
#include <format>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "cpu/memory.h"
#include "cpu/variants.h"

namespace cerl {
namespace cpu {
namespace {

// Selects an older instruction set, so that one machine can test all of them.
constexpr const char* kOverrideVariable = "CERL_CPU_INSTRUCTIONS";
constexpr int32_t kAttentionTasksPerCore = 2;

struct InstructionSet {
  std::string name;
  BackendFactory* float32;
  BackendFactory* bfloat16;
  bool hasBfloat16Dot = false;
};

// Ordered from oldest to newest.
std::vector<InstructionSet> listSupportedSets() {
  std::vector<InstructionSet> sets{
      {"baseline", baseline_float32::createBackend, baseline_bfloat16::createBackend}};
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (avx2) sets.push_back({"avx2", avx2_float32::createBackend, avx2_bfloat16::createBackend});
  if (avx512)
    sets.push_back({"avx512", avx512_float32::createBackend, avx2_bfloat16::createBackend});
  if (avx512 && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back(
        {"avx512-bf16", avx512_float32::createBackend, avx512_bfloat16::createBackend, true});
  }
#endif
  return sets;
}

InstructionSet selectInstructionSet() {
  const std::vector<InstructionSet> sets = listSupportedSets();
  const char* requested = std::getenv(kOverrideVariable);
  if (!requested || !*requested) return sets.back();
  std::string names;
  for (const InstructionSet& set : sets) {
    if (set.name == requested) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument(
      std::format("{} must be unset or one of {} on this processor, got \"{}\".", kOverrideVariable,
                  names, requested));
}

std::string readProcessorName() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace
}  // namespace cpu

DeviceInfo describeDevice() {
  const cpu::InstructionSet set = cpu::selectInstructionSet();
  const cpu::MemorySize memory = cpu::readMemorySize();
  const int32_t coreCount = std::max(1U, std::thread::hardware_concurrency());
  return {.name = cpu::readProcessorName(),
          .details = set.name,
          .totalBytes = memory.totalBytes,
          .freeBytes = memory.freeBytes,
          .fastBfloat16 = set.hasBfloat16Dot,
          .attentionTile = cpu::kAttentionTile,
          .attentionWorkers = coreCount * cpu::kAttentionTasksPerCore};
}

std::unique_ptr<Backend> openBackend(const BackendOptions& options) {
  const cpu::InstructionSet set = cpu::selectInstructionSet();
  return (options.dtype == Dtype::float32 ? set.float32 : set.bfloat16)(options);
}

}  // namespace cerl
