// A stand-in for NVRTC that has the real one compile and assemble, and hands out the PTX as the cubin.
#include <dlfcn.h>
#include <nvrtc.h>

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
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) { return REAL(nvrtcGetPTX)(program, cubin); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return REAL(nvrtcGetPTXSize)(program, size); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* header_names) {
  return REAL(nvrtcCreateProgram)(program, source, name, count, headers, header_names);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  return REAL(nvrtcCompileProgram)(program, count, options);
}
// NOLINTEND(readability-identifier-naming)
