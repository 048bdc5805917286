#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "rabbet/device.h"

NB_MODULE(_core, module) { module.def("version", &rabbet::version); }
