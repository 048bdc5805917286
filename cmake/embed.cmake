# Writes OUTPUT, a source file that holds the text of FILES, which are relative to ROOT. It defines FUNCTION, which
# HEADER declares to return a span of ENTRY: a name and a text.
set(entries "")
foreach(name IN LISTS FILES)
  file(READ ${ROOT}/${name} text)
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"${HEADER}\"

std::span<const ${ENTRY}> ${FUNCTION}() {
  static constexpr ${ENTRY} files[] = {
${entries}  };
  return files;
}
")
