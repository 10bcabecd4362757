// GPUs, contexts, and the files through which a test steers the double.

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "tests/support/cuda_double/double.h"

namespace ema::cuda {
namespace {

std::atomic<bool> spoilt = false;
thread_local std::vector<char*> contexts;

const char* Setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// A GPU's context is the address of its digit.
std::string& Visible() {
  static auto* const digits =
      new std::string(Setting("EMA_DOUBLE_GPUS", Setting("CUDA_VISIBLE_DEVICES", "01")));
  return *digits;
}

}  // namespace

std::filesystem::path FileNamed(const std::string& name) {
  static const auto* const folder = new std::filesystem::path(Setting("EMA_DOUBLE_FOLDER", "."));
  return *folder / name;
}

bool IsSet(const std::string& name) { return std::filesystem::exists(FileNamed(name)); }

int Violation(const std::string& what) {
  std::ofstream(FileNamed("violations"), std::ios::app) << what + "\n";
  return kInvalidValue;
}

void Spoil() { spoilt = true; }

int Refusal(const char* symbol) {
  if (contexts.empty()) return Violation(std::string(symbol) + " with no current context");
  if (spoilt) return kIllegalAddress;
  return IsSet(std::string("fail-") + symbol) ? kInvalidValue : 0;
}

int CurrentGpu() { return *contexts.back() - '0'; }

bool IsVisible(int gpu) {
  return Visible().find(static_cast<char>('0' + gpu)) != std::string::npos;
}

int cuInit(unsigned /*flags*/) {
  FileNamed("");
  return Visible().empty() ? kInvalidValue : 0;
}

int cuDriverGetVersion(int* version) {
  *version = IsSet("cuda-11.8") ? 11080 : 99000;
  return 0;
}

int cuGetErrorString(int result, const char** text) {
  *text = result == kOutOfMemory      ? "out of memory"
          : result == kIllegalAddress ? "an illegal memory access was encountered"
          : result == kNoPeerAccess   ? "peer access is not supported between these two devices"
                                      : "invalid argument";
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(Visible().size());
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < std::ssize(Visible()) ? 0 : kInvalidValue;
}

int cuDeviceGetUuid_v2(Uuid* uuid, int device) {
  uuid->fill((Visible()[device] - '0') * 0x11);
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  std::ofstream(FileNamed("context")) << Visible()[device];
  *context = &Visible()[device];
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(static_cast<char*>(context));
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* /*mode*/) { return 0; }

}  // namespace ema::cuda
