# Writes OUTPUT, a source file that holds the text of FILES, which are relative to ROOT.
set(entries "")
foreach(name IN LISTS FILES)
  file(READ ${ROOT}/${name} text)
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"backends/cuda/runtime/device_code.h\"

std::span<const rabbet::detail::cuda::DeviceFile> rabbet::detail::cuda::device_files() {
  static constexpr DeviceFile files[] = {
${entries}  };
  return files;
}
")
