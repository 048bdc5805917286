# The toolchain of `./dev wheel`. The prefix holds what requirements/wheel*.txt list.
set(tools $ENV{RABBET_WHEEL_TOOLS})
set(CMAKE_CXX_COMPILER ${tools}/bin/x86_64-conda-linux-gnu-g++)
list(APPEND CMAKE_PREFIX_PATH ${tools})
# The system's include folder would hide the old glibc's headers.
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)

# manylinux_2_28's libstdc++ is older than C++20, so Rabbet keeps one to itself. libgcc stays shared: a thread that
# Python ends is unwound by the system's copy.
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--exclude-libs,ALL -Wl,-rpath-link,${tools}/lib")
set(CMAKE_MODULE_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})
set(CMAKE_SHARED_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})

set(RABBET_HIGHWAY_HEADERS_ONLY ON CACHE BOOL "")  # conda-forge's libhwy needs a later libgcc
