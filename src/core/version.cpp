#include "rabbet/device.h"

std::string rabbet::version() { return RABBET_VERSION; }
