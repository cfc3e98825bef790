// A layer's tensors, in the form that the op table takes.
#pragma once

#include <array>
#include <vector>

#include "tensorrt/fields.h"

namespace arctune::tensorrt {

// TensorRT numbers only the tensors that are present; so do these methods.
class Call {
 public:
  Call(const Settings& settings, int input_count, int output_count);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void set_input(int index, nvinfer1::DataType type, const nvinfer1::Dims& dims = {},
                 const void* data = nullptr);
  void set_output(int index, nvinfer1::DataType type, const nvinfer1::Dims& dims, void* data);

  // The outputs' types, from the inputs' types. Throws if the op does not take those.
  std::vector<nvinfer1::DataType> output_types();

  // Whether the op takes the first `count` inputs' types, given suitable types for the rest.
  bool takes_first(int count) const;

  // Throws if the inputs' shapes or types do not suit the op.
  void check_inputs();

  const ArctuneCall* get() const { return &call_; }

 private:
  using Shape = std::array<int64_t, nvinfer1::Dims::MAX_DIMS>;

  const Settings& settings_;
  std::vector<int> input_slots_, output_slots_;
  std::vector<Shape> shapes_;
  std::vector<ArctuneTensor> tensors_;  // the op's inputs, then its outputs
  ArctuneCall call_;
};

bool is_supported(nvinfer1::DataType type);

}  // namespace arctune::tensorrt
