rabbet_part(rabbet_cpu reference)
target_sources(rabbet_cpu PRIVATE device.cpp)
