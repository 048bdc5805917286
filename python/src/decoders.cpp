// Token generation. rabbet.Model gives it its public form.
#include <nanobind/stl/map.h>

#include "call.h"
#include "rabbet/generate.h"

namespace rabbet::python {

void bind_decoders(nb::module_& module) {
  nb::class_<TokenStream>(module, "TokenStream").def("next", converting(+[](TokenStream self) { return self.next(); }));
  nb::class_<Decoder>(module, "Decoder")
      .def(
          "__init__",
          [](Decoder* self, const Model& graph, const CompileOptions& options, const std::string& ids,
             const std::string& mask, const std::string& positions, const std::string& logits,
             const std::map<std::string, std::string>& cache) {
            new (self) Decoder(graph, options, {ids, mask, positions, logits, cache});
          },
          "graph"_a, "options"_a, "ids"_a = "", "mask"_a = "", "positions"_a = "", "logits"_a = "",
          "cache"_a = nb::dict())
      .def("stream",
           converting(+[](const Decoder& self, const Tensors& arrays, const std::vector<std::string>& names,
                          std::int64_t max_new_tokens, double temperature, std::int64_t top_k, double top_p,
                          std::optional<std::uint64_t> seed, const std::vector<std::int64_t>& stop_tokens,
                          std::optional<std::int64_t> pad_token) {
             GenerateOptions options{max_new_tokens, temperature, top_k, top_p, seed, stop_tokens, pad_token};
             for (std::size_t i = 0; i < names.size(); ++i)
               (names[i].empty() ? options.attention_mask : options.inputs[names[i]]) = arrays.at(i + 1);
             return self.generate_stream(arrays.at(0), options);
           }),
           "arrays"_a, "names"_a, "max_new_tokens"_a, "temperature"_a, "top_k"_a, "top_p"_a, "seed"_a.none(),
           "stop_tokens"_a, "pad_token"_a.none());
}

}  // namespace rabbet::python
