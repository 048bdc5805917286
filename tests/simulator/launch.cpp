// The driver's modules, launches and tensor maps, with the rules that cuda.h gives for their arguments.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "driver.h"
#include "machine.h"
#include "tensor_map.h"

using namespace simulator;

namespace {

Kernel& kernel_of(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }

Launch checked_launch(const CUlaunchConfig& config, const Kernel& kernel) {
  Launch launch{&kernel,
                {config.gridDimX, config.gridDimY, config.gridDimZ},
                {config.blockDimX, config.blockDimY, config.blockDimZ}};
  launch.dynamic_shared_bytes = config.sharedMemBytes;
  if (kernel.required_cluster[0] != 0) launch.cluster = kernel.required_cluster;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const CUlaunchAttributeValue& value = config.attrs[i].value;
    if (config.attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      launch.dependent = value.programmaticStreamSerializationAllowed != 0;
    if (config.attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
  }
  const auto& [grid, block, cluster] = std::tie(launch.grid, launch.block, launch.cluster);
  const u64 threads = u64{block[0]} * block[1] * block[2];
  if (threads == 0 || threads > kernel.most_threads || block[2] > 64)
    fault(kernel.name, " takes at most ", kernel.most_threads, " threads a block, and got ", threads);
  if (config.sharedMemBytes > kernel.most_dynamic_shared_bytes) {
    fault(kernel.name, " gets ", config.sharedMemBytes, " bytes of dynamic shared memory, but its attribute allows ",
          kernel.most_dynamic_shared_bytes);
  }
  REQUIRE(grid[0] <= INT32_MAX && grid[1] <= 65535 && grid[2] <= 65535);
  for (int axis = 0; axis < 3; ++axis) REQUIRE(grid[axis] > 0 && cluster[axis] > 0 && grid[axis] % cluster[axis] == 0);
  REQUIRE(cluster[0] * cluster[1] * cluster[2] <= (kernel.allows_large_clusters ? 16 : 8));
  REQUIRE(kernel.required_cluster[0] == 0 || cluster == kernel.required_cluster);
  return launch;
}

/// Registers are not counted: only ptxas knows them.
int blocks_per_processor(const Kernel& kernel, u32 threads, size_t dynamic_shared_bytes) {
  if (threads == 0 || dynamic_shared_bytes > kernel.most_dynamic_shared_bytes) return 0;
  const size_t shared = first_shared_address + kernel.static_shared_bytes + dynamic_shared_bytes;
  return std::min<size_t>({32, 64 / ((threads + 31) / 32), (most_shared_bytes() + first_shared_address) / shared});
}

/// What tiled and im2col maps have in common. `row` is the box's innermost size.
TensorMap checked_map(CUtensorMapDataType type, u32 rank, void* address, const cuuint64_t* sizes,
                      const cuuint64_t* strides, u32 row, const u32* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE) fault("interleaved layouts are not simulated");
  REQUIRE(u32(type) <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ && u32(swizzle) <= CU_TENSOR_MAP_SWIZZLE_128B);
  REQUIRE(u32(promotion) <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B && u32(fill) <= 1);
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
  REQUIRE(rank >= 1 && rank <= 5);
  TensorMap map{.rank = u8(rank),
                .element_bytes = std::array<u8, 13>{1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4}[type],
                .swizzle_span = u8(16 << swizzle),
                .address = reinterpret_cast<u64>(address),
                .fills_with_nan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                .rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32};
  REQUIRE(map.address % 16 == 0);
  for (u32 axis = 0; axis < rank; ++axis) {
    REQUIRE(sizes[axis] >= 1 && sizes[axis] <= 1ULL << 32);
    REQUIRE(steps[axis] >= 1 && steps[axis] <= 8);
    REQUIRE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40));
    map.sizes[axis] = sizes[axis];
    map.steps[axis] = steps[axis];
    if (axis > 0) map.strides[axis - 1] = strides[axis - 1];
  }
  REQUIRE(row >= 1 && row <= 256 && row * map.element_bytes % 16 == 0);
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row * map.element_bytes <= map.swizzle_span);
  map.box[0] = row;
  return map;
}

void store_map(CUtensorMap* result, const TensorMap& map) {
  REQUIRE(reinterpret_cast<u64>(result) % 64 == 0);
  std::memcpy(static_cast<void*>(result), &map, sizeof map);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): cuda.h chose these names
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto load = [&] {
    const std::string_view ptx = static_cast<const char*>(image);
    if (ptx.find(".version") == std::string_view::npos)
      fault("this is not PTX; is RABBET_CACHE_DIR shared with a GPU, or RABBET_CUDA_ROOTS set?");
    auto* const made = new Module(ptx);
    std::istringstream(std::string(ptx.substr(2, 32))) >> made->used_registers >> made->spilled_bytes;
    *module = reinterpret_cast<CUmodule>(made);
  };
  return call(__func__, load, CUDA_ERROR_INVALID_IMAGE);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
  return call(__func__, [&] { delete reinterpret_cast<Module*>(module); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto& kernels = reinterpret_cast<Module*>(module)->kernels;
  if (!kernels.contains(name)) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(&kernels.at(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return call(__func__, [&] {
    Kernel& kernel = kernel_of(function);
    if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) kernel.allows_large_clusters = value != 0;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    REQUIRE(value >= 0 && value + kernel.static_shared_bytes <= most_shared_bytes());
    kernel.most_dynamic_shared_bytes = value;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return call(__func__, [&] {
    const Kernel& kernel = kernel_of(function);
    switch (attribute) {
      case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = kernel.most_threads; break;
      case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = kernel.static_shared_bytes; break;
      case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = kernel.most_dynamic_shared_bytes; break;
      default: fault("attribute ", attribute, " is not simulated");
    }
  });
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* bytes) {
  if (index >= kernel_of(function).parameters.size()) return CUDA_ERROR_INVALID_VALUE;
  *offset = kernel_of(function).parameters[index].offset;
  if (bytes != nullptr) *bytes = kernel_of(function).parameters[index].bytes;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  return call(__func__, [&] { *blocks = blocks_per_processor(kernel_of(function), threads, shared_bytes); });
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* config) {
  return call(__func__, [&] {
    const Launch launch = checked_launch(*config, kernel_of(function));
    const int blocks = blocks_per_processor(*launch.kernel, volume(launch.block), launch.dynamic_shared_bytes);
    *clusters = std::max(1U, processor_count() * blocks / volume(launch.cluster));
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  Launch launch;
  const CUresult result = call(__func__, [&] {
    const Kernel& kernel = kernel_of(function);
    REQUIRE(extra == nullptr);
    launch = checked_launch(*config, kernel);
    launch.parameters.resize(kernel.parameter_bytes);
    for (const Kernel::Parameter& p : kernel.parameters)
      std::memcpy(&launch.parameters[p.offset], *arguments++, p.bytes);
  });
  if (result != CUDA_SUCCESS) return result;
  return enqueue(config->hStream, [launch] {
    const u64 instructions = std::getenv("RABBET_SIMULATOR_IDLE") == nullptr ? run(launch) : 0;
    ticks += instructions;
    if (std::getenv("RABBET_SIMULATOR_TRACE") == nullptr) return;
    std::fprintf(stderr,
                 "simulator: %s, %u blocks of %u threads in clusters of %u, %u shared bytes, %u registers, %u bytes "
                 "spilled: %lu instructions\n",
                 launch.kernel->name.c_str(), volume(launch.grid), volume(launch.block), volume(launch.cluster),
                 u32(launch.dynamic_shared_bytes + launch.kernel->static_shared_bytes),
                 launch.kernel->module->used_registers, launch.kernel->module->spilled_bytes, instructions);
  });
}

CUresult cuLaunchKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z,
                        u32 shared_bytes, CUstream stream, void** arguments, void** extra) {
  const CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, arguments, extra);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType type, u32 rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const u32* box, const u32* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return call(__func__, [&] {
    TensorMap map =
        checked_map(type, rank, address, sizes, strides, box[0], steps, interleave, swizzle, promotion, fill);
    for (u32 axis = 1; axis < rank; ++axis) {
      REQUIRE(box[axis] >= 1 && box[axis] <= 256);
      map.box[axis] = box[axis];
    }
    store_map(result, map);
  });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* result, CUtensorMapDataType type, u32 rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower, const int* upper,
                                 u32 channels, u32 pixels, const u32* steps, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                 CUtensorMapFloatOOBfill fill) {
  return call(__func__, [&] {
    TensorMap map =
        checked_map(type, rank, address, sizes, strides, channels, steps, interleave, swizzle, promotion, fill);
    REQUIRE(rank >= 3 && pixels >= 1 && pixels <= 1024);
    const int limit = 1 << (16 / (rank - 2) - 1);
    for (u32 i = 0; i < rank - 2; ++i) {
      REQUIRE(lower[i] >= -limit && lower[i] < limit && upper[i] >= -limit && upper[i] < limit);
      REQUIRE(i64(sizes[i + 1]) + upper[i] > lower[i]);
      map.lower[i] = lower[i];
      map.upper[i] = upper[i];
    }
    map.im2col = true;
    map.box[1] = pixels;
    store_map(result, map);
  });
}
// NOLINTEND(readability-identifier-naming)
