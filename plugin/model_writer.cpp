#include "model_writer.h"

#include <protozero/pbf_writer.hpp>

namespace rabbet::plugin {
namespace {

using protozero::pbf_writer;

// The numbers that onnx.proto gives.
enum ModelField : std::uint32_t { model_ir_version = 1, model_graph = 7, model_opset_import = 8 };
enum OpsetField : std::uint32_t { opset_version = 2 };
enum GraphField : std::uint32_t { graph_node = 1, graph_initializer = 5, graph_input = 11, graph_output = 12 };
enum NodeField : std::uint32_t {
  node_input = 1,
  node_output,
  node_name,
  node_op_type,
  node_attribute,
  node_domain = 7
};
enum TensorField : std::uint32_t { tensor_dims = 1, tensor_data_type = 2, tensor_name = 8, tensor_raw_data = 9 };
enum PortField : std::uint32_t { port_name = 1, port_type = 2 };
enum TypeField : std::uint32_t { type_tensor = 1 };
enum TensorTypeField : std::uint32_t { type_element = 1, type_shape = 2 };
enum ShapeField : std::uint32_t { shape_dim = 1 };
enum DimensionField : std::uint32_t { dim_value = 1, dim_param = 2 };
enum AttributeField : std::uint32_t {
  attribute_name = 1,
  attribute_f,
  attribute_i,
  attribute_s,
  attribute_t,
  attribute_floats = 7,
  attribute_ints,
  attribute_strings,
  attribute_type = 20
};
enum AttributeType : std::int32_t { is_float = 1, is_int, is_string, is_tensor, is_floats = 6, is_ints, is_strings };

/// What comes before a field's bytes. protozero's own stops at 4 GiB, and needs the bytes at hand.
std::string field_head(std::uint32_t field, std::size_t size) {
  std::string head;
  protozero::add_varint_to_buffer(&head, field << 3 | static_cast<int>(protozero::pbf_wire_type::length_delimited));
  protozero::add_varint_to_buffer(&head, size);
  return head;
}

std::string_view raw_values(Ort::ConstValue tensor) {
  if (tensor.GetTensorTypeAndShapeInfo().GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
    throw std::runtime_error("strings are not supported");
  return {static_cast<const char*>(tensor.GetTensorRawData()), tensor.GetTensorSizeInBytes()};
}

/// A TensorProto, up to its values.
std::string tensor_head(const std::string& name, Ort::ConstValue tensor) {
  const Ort::TensorTypeAndShapeInfo info = tensor.GetTensorTypeAndShapeInfo();
  std::string head;
  pbf_writer writer(head);
  for (const std::int64_t size : info.GetShape()) writer.add_int64(tensor_dims, size);
  writer.add_int32(tensor_data_type, info.GetElementType());
  writer.add_string(tensor_name, name);
  return head + field_head(tensor_raw_data, raw_values(tensor).size());
}

std::string shape_bytes(Ort::ConstTensorTypeAndShapeInfo info) {
  const std::vector<std::int64_t> sizes = info.GetShape();
  const std::vector<const char*> names = info.GetSymbolicDimensions();
  std::string shape;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    pbf_writer writer(shape);
    pbf_writer dim(writer, shape_dim);
    sizes[axis] >= 0 ? dim.add_int64(dim_value, sizes[axis]) : dim.add_string(dim_param, names[axis]);
  }
  return shape;
}

void write_port(std::string& graph, GraphField field, const std::string& name, Ort::ConstValueInfo value,
                bool with_shape) {
  const Ort::ConstTypeInfo type = value.TypeInfo();
  if (type == nullptr || type.GetONNXType() != ONNX_TYPE_TENSOR)
    throw std::runtime_error("'" + value.GetName() + "' is not known to be a tensor");
  const Ort::ConstTensorTypeAndShapeInfo info = type.GetTensorTypeAndShapeInfo();
  pbf_writer writer(graph);
  pbf_writer port(writer, field);
  port.add_string(port_name, name);
  pbf_writer any_type(port, port_type);
  pbf_writer tensor(any_type, type_tensor);
  tensor.add_int32(type_element, info.GetElementType());
  if (with_shape && Ort::GetApi().TensorTypeAndShape_HasShape(info)) tensor.add_message(type_shape, shape_bytes(info));
}

template <class T>
T single(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T>
std::vector<T> list(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

AttributeType write_value(pbf_writer& writer, Ort::ConstOpAttr attribute) {
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_FLOAT: writer.add_float(attribute_f, single<float>(attribute)); return is_float;
    case ORT_OP_ATTR_INT: writer.add_int64(attribute_i, single<std::int64_t>(attribute)); return is_int;
    case ORT_OP_ATTR_STRING: writer.add_string(attribute_s, single<std::string>(attribute)); return is_string;
    case ORT_OP_ATTR_FLOATS:
      for (const float value : list<float>(attribute)) writer.add_float(attribute_floats, value);
      return is_floats;
    case ORT_OP_ATTR_INTS:
      for (const std::int64_t value : list<std::int64_t>(attribute)) writer.add_int64(attribute_ints, value);
      return is_ints;
    case ORT_OP_ATTR_STRINGS:
      for (const std::string& value : list<std::string>(attribute)) writer.add_string(attribute_strings, value);
      return is_strings;
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor(nullptr);
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      writer.add_message(attribute_t, tensor_head("", tensor.GetConst()).append(raw_values(tensor.GetConst())));
      return is_tensor;
    }
    default: throw std::runtime_error("the attribute '" + attribute.GetName() + "' is a graph or a type");
  }
}

}  // namespace

ModelWriter::ModelWriter(Ort::ConstGraph graph) {
  pbf_writer model(model_);
  model.add_int64(model_ir_version, graph.GetOnnxIRVersion());
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    if (domain.empty()) pbf_writer(model, model_opset_import).add_int64(opset_version, version);
  }
}

void ModelWriter::add_input(const std::string& name, Ort::ConstValueInfo value, bool with_shape) {
  write_port(graph_, graph_input, name, value, with_shape);
}

void ModelWriter::add_output(const std::string& name, Ort::ConstValueInfo value) {
  write_port(graph_, graph_output, name, value, false);
}

void ModelWriter::add_weight(const std::string& name, Ort::ConstValue weight) {
  const std::string head = tensor_head(name, weight);
  const std::string_view values = raw_values(weight);
  weights_.push_back({field_head(graph_initializer, head.size() + values.size()) + head, values});
}

void ModelWriter::add_node(Ort::ConstNode node, const std::string& name, const std::vector<std::string>& inputs,
                           const std::vector<std::string>& outputs) {
  pbf_writer graph(graph_);
  pbf_writer writer(graph, graph_node);
  for (const std::string& input : inputs) writer.add_string(node_input, input);
  for (const std::string& output : outputs) writer.add_string(node_output, output);
  writer.add_string(node_name, name);
  writer.add_string(node_op_type, node.GetOperatorType());
  writer.add_string(node_domain, node.GetDomain());
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    pbf_writer fields(writer, node_attribute);
    fields.add_string(attribute_name, attribute.GetName());
    fields.add_enum(attribute_type, write_value(fields, attribute));
  }
}

std::string ModelWriter::bytes() const {
  std::size_t size = graph_.size();
  for (const auto& [head, values] : weights_) size += head.size() + values.size();
  std::string bytes = model_ + field_head(model_graph, size);
  bytes.reserve(bytes.size() + size);
  bytes += graph_;
  for (const auto& [head, values] : weights_) bytes.append(head).append(values);
  return bytes;
}

Ort::ConstValue weight_of(Ort::ConstValueInfo value) {
  Ort::ConstValue weight(nullptr);
  if (value.IsConstantInitializer()) Ort::ThrowOnError(value.GetInitializer(weight));
  return weight;
}

}  // namespace rabbet::plugin
