// Everything that is spelled differently in oneDNN 2 and oneDNN 3.
#pragma once

#include <array>
#include <oneapi/dnnl/dnnl.hpp>

#include "rabbet/shape.h"

namespace rabbet::detail::cpu {

/// Version 3 takes the arguments of an operation directly, and version 2 in a descriptor.
template <class Primitive, class... Arguments>
dnnl::primitive_desc describe(const dnnl::engine& engine, const dnnl::primitive_attr& attributes,
                              const Arguments&... arguments) {
#if DNNL_VERSION_MAJOR >= 3
  return typename Primitive::primitive_desc(engine, arguments..., attributes);
#else
  return typename Primitive::primitive_desc(typename Primitive::desc(arguments...), attributes, engine);
#endif
}

inline void append_eltwise(dnnl::post_ops& operations, dnnl::algorithm algorithm, float alpha, float beta) {
#if DNNL_VERSION_MAJOR >= 3
  operations.append_eltwise(algorithm, alpha, beta);
#else
  operations.append_eltwise(1, algorithm, alpha, beta);
#endif
}

inline Shape sizes_of(const dnnl::memory::desc& description) {
#if DNNL_VERSION_MAJOR >= 3
  return description.get_dims();
#else
  return description.dims();
#endif
}

/// Equal for descriptors that lay out the same sizes in the same way.
inline std::string layout_name(const dnnl::memory::desc& description) {
#if DNNL_VERSION_MAJOR >= 3
  const std::array lists{description.get_padded_dims(), description.get_strides(), description.get_inner_blks(),
                         description.get_inner_idxs()};
#else
  const auto& data = description.data;
  const auto& blocking = data.format_desc.blocking;
  const auto first = [](const dnnl_dim_t* values, int count) { return dnnl::memory::dims(values, values + count); };
  const std::array lists{first(data.padded_dims, data.ndims), first(blocking.strides, data.ndims),
                         first(blocking.inner_blks, blocking.inner_nblks),
                         first(blocking.inner_idxs, blocking.inner_nblks)};
#endif
  std::string name;
  for (const dnnl::memory::dims& list : lists) name += to_string(list);
  return name;
}

}  // namespace rabbet::detail::cpu
