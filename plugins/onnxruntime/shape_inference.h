#pragma once

#include "core/op.h"
#include "onnxruntime/api.h"

namespace arctune::ort {

// Gives a node's outputs their shapes, symbolic dimensions included, when a session is created.
void infer_shapes(const Api& api, const Op& op, InferContext* context);

}  // namespace arctune::ort
