# Writes the ```cpp blocks of the Markdown files PAGES, which lie under ROOT, to the C++ file OUTPUT.
#
# The blocks under one "## " heading become the body of one function, unless they are a whole program. A section that
# holds the line <!-- needs a GPU --> runs only on one. Compiler errors and failed assertions name the page's own lines.
cmake_minimum_required(VERSION 3.25)

set(code "")
set(table "")
set(count 0)

macro(start_section title)
  set(heading "${title}")
  set(body "")
  set(needs_gpu false)
endmacro()

macro(finish_section)
  if(NOT body STREQUAL "")
    math(EXPR count "${count} + 1")
    if(body MATCHES "int main\\(\\)")
      string(REPLACE "int main()" "void run()" body "${body}")
    else()
      set(body "void run() {\n[[maybe_unused]] const rb::Device device = rb::Device::best();\n${body}}\n")
    endif()
    string(APPEND code "namespace section_${count} {\n${body}}\n")
    string(APPEND table "    {R\"(${page}: ${heading})\", ${needs_gpu}, section_${count}::run},\n")
  endif()
endmacro()

foreach(page IN LISTS PAGES)
  file(READ ${ROOT}/${page} text)
  set(number 0)
  set(in_block false)
  start_section("the top")
  # A list of lines would break at every semicolon.
  while(text MATCHES "^([^\n]*)\n(.*)$")
    set(line "${CMAKE_MATCH_1}")
    set(text "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    if(line STREQUAL "```cpp")
      set(in_block true)
      math(EXPR next "${number} + 1")
      string(APPEND body "#line ${next} \"${page}\"\n")
    elseif(line STREQUAL "```")
      set(in_block false)
    elseif(in_block)
      if(line MATCHES "^#include <")
        string(PREPEND code "${line}\n")
        set(line "")
      endif()
      string(APPEND body "${line}\n")
    elseif(line MATCHES "```(cpp|c\\+\\+)")
      message(FATAL_ERROR "${page}:${number}: a C++ block is run only if its first line is exactly ```cpp")
    elseif(line STREQUAL "<!-- needs a GPU -->")
      set(needs_gpu true)
    elseif(line MATCHES "^## (.*)")
      set(title "${CMAKE_MATCH_1}")
      finish_section()
      start_section("${title}")
    endif()
  endwhile()
  finish_section()
endforeach()

file(WRITE ${OUTPUT} "#include <rabbet/rabbet.h>
#include <algorithm>
#include <cassert>
#include <iostream>
#include \"sections.h\"
namespace rb = rabbet;
${code}
std::vector<Section> sections() {
  return {
${table}  };
}
")
