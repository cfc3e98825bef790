// The files that the tests and the driver exchange: 64-bit words, and bytes after their count.
#pragma once

#include <NvInferRuntime.h>

#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

inline void require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

struct Tensor {
  nvinfer1::DataType type;
  nvinfer1::Dims dims;
  std::string bytes;
};

using Tensors = std::vector<Tensor>;

struct Field {
  std::string name;
  nvinfer1::PluginFieldType type;
  int32_t length;
  std::string bytes;
};

// One node, and the inputs of its calls, which differ only in shape and values.
struct Layer {
  std::string title, op;
  std::vector<Field> fields;
  std::vector<Field> stored;  // if any, these are loaded in place of the serialised fields
  std::vector<Tensors> calls;
};

class Reader {
 public:
  explicit Reader(const char* path) : file_(path, std::ios::binary) {}

  std::vector<Layer> layers() {
    return list([&] {
      return Layer{bytes(), bytes(), list([&] { return field(); }), list([&] { return field(); }),
                   list([&] { return list([&] { return tensor(); }); })};
    });
  }

 private:
  int64_t word() {
    int64_t value;
    require(bool(file_.read(reinterpret_cast<char*>(&value), sizeof value)), "short input file");
    return value;
  }

  std::string bytes() {
    std::string value(word(), '\0');
    require(bool(file_.read(value.data(), value.size())), "short input file");
    return value;
  }

  template <class Read>
  auto list(Read read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items;
    for (int64_t left = word(); left > 0; --left) items.push_back(read());
    return items;
  }

  Field field() {
    return {bytes(), static_cast<nvinfer1::PluginFieldType>(word()), static_cast<int32_t>(word()),
            bytes()};
  }

  Tensor tensor() {
    Tensor value{static_cast<nvinfer1::DataType>(word()), {static_cast<int32_t>(word()), {}}, {}};
    for (int axis = 0; axis < value.dims.nbDims; ++axis) value.dims.d[axis] = word();
    value.bytes = bytes();
    return value;
  }

  std::ifstream file_;
};

class Writer {
 public:
  explicit Writer(const char* path) : file_(path, std::ios::binary) {}

  void put(int64_t value) { file_.write(reinterpret_cast<const char*>(&value), sizeof value); }

  void put(const std::string& bytes) {
    put(static_cast<int64_t>(bytes.size()));
    file_ << bytes;
  }

  void put(const Field& field) {
    put(field.name);
    put(static_cast<int64_t>(field.type));
    put(field.length);
    put(field.bytes);
  }

  void put(const Tensor& tensor) {
    put(static_cast<int64_t>(tensor.type));
    put(tensor.dims.nbDims);
    for (int axis = 0; axis < tensor.dims.nbDims; ++axis) put(tensor.dims.d[axis]);
    put(tensor.bytes);
  }

  template <class Item>
  void put(const std::vector<Item>& items) {
    put(static_cast<int64_t>(items.size()));
    for (const Item& item : items) put(item);
  }

 private:
  std::ofstream file_;
};
