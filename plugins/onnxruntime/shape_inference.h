#pragma once

#include "core/op.h"
#include "onnxruntime/api.h"

namespace arctune::ort {

// `release` is the N of ONNX Runtime 1.N. False where the runtime would crash before calling us.
bool can_infer_shapes(const Op& op, int release);

// Gives a node's outputs their shapes, symbolic dimensions included, when a session is created.
void infer_shapes(const Api& api, const Op& op, int release, InferContext* context);

}  // namespace arctune::ort
