// A stand-in for NVRTC that has the real one compile and assemble, and hands out the PTX as the cubin.
// A comment ahead of it gives the registers that ptxas used, and the bytes that it spilled.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstring>
#include <regex>
#include <string>
#include <vector>

namespace {

void* real_symbol(const char* name) {
  static void* const library = [] {
    dlopen(RABBET_NVRTC_BUILTINS, RTLD_LAZY);  // NVRTC asks for it by name alone
    return dlopen(RABBET_NVRTC, RTLD_LAZY);
  }();
  return dlsym(library, name);
}

}  // namespace

#define REAL(function) reinterpret_cast<decltype(&function)>(real_symbol(#function))

namespace {

std::string usage_of(nvrtcProgram program) {
  size_t size = 0;
  REAL(nvrtcGetProgramLogSize)(program, &size);
  std::string log(size, ' ');
  REAL(nvrtcGetProgramLog)(program, log.data());
  const auto number = [&](const char* pattern) {
    std::smatch found;
    return std::regex_search(log, found, std::regex(pattern)) ? found.str(1) : "0";
  };
  return "// " + number("Used (\\d+) registers") + ' ' + number("(\\d+) bytes spill stores") + '\n';
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): nvrtc.h chose these names
nvrtcResult nvrtcVersion(int* major, int* minor) { return REAL(nvrtcVersion)(major, minor); }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return REAL(nvrtcGetNumSupportedArchs)(count); }
nvrtcResult nvrtcGetSupportedArchs(int* list) { return REAL(nvrtcGetSupportedArchs)(list); }
const char* nvrtcGetErrorString(nvrtcResult result) { return REAL(nvrtcGetErrorString)(result); }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return REAL(nvrtcDestroyProgram)(program); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return REAL(nvrtcGetProgramLog)(program, log); }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return REAL(nvrtcGetProgramLogSize)(program, size);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return REAL(nvrtcGetPTX)(program, ptx); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) { return REAL(nvrtcGetPTXSize)(program, size); }

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return REAL(nvrtcGetPTX)(program, stpcpy(cubin, usage_of(program).c_str()));
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  const nvrtcResult result = REAL(nvrtcGetPTXSize)(program, size);
  *size += usage_of(program).size();
  return result;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* header_names) {
  return REAL(nvrtcCreateProgram)(program, source, name, count, headers, header_names);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  std::vector<const char*> all(options, options + count);
  all.push_back("--ptxas-options=-v");
  return REAL(nvrtcCompileProgram)(program, count + 1, all.data());
}
// NOLINTEND(readability-identifier-naming)
