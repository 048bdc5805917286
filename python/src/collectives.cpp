// What rabbet.Communicator is built on.
#include "rabbet/collectives.h"

#include "call.h"

namespace rabbet::python {

void bind_collectives(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator")
      .def_static("join", converting(+[](int rank, int size, const Path& folder, Device device, double timeout,
                                         const std::string& interface) {
                    return Communicator(rank, size, folder.text, device, {timeout, interface});
                  }))
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("device", &Communicator::device)
      .def("all_reduce",
           converting(+[](const Communicator& self, const Tensors& tensors, bool is_mean, const std::string& tag) {
             return self.all_reduce(tensors, is_mean ? Combine::mean : Combine::sum, tag);
           }))
      .def("broadcast", converting(+[](const Communicator& self, const Tensors& tensors, int root,
                                       const std::string& tag) { return self.broadcast(tensors, root, tag); }))
      .def("barrier", &Communicator::barrier, WithoutGil());
}

}  // namespace rabbet::python
