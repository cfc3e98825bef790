// The few parts of ONNX Runtime's C API that the adapter uses. No wheel ships the official header,
// and the API is an append-only table of functions, so positions and signatures are enough.
#pragma once

#include <cstddef>
#include <cstdint>

namespace arctune::ort {

// The oldest version with shape inference and ParallelFor. A runtime refuses ops newer than itself.
constexpr uint32_t kApiVersion = 18;

struct Status;
struct Domain;
struct SessionOptions;
struct Value;
struct TypeAndShape;
struct KernelInfo;
struct KernelContext;
struct InferContext;
struct OpAttribute;
struct CustomOp;

constexpr int kInvalidArgument = 2;  // OrtErrorCode
constexpr int kRequiredTensor = 0;   // OrtCustomOpInputOutputCharacteristic
constexpr int kOptionalTensor = 1;
constexpr int kVariadicTensor = 2;
constexpr int kDeviceMemory = 0;      // OrtMemTypeDefault
constexpr int kIntegerAttribute = 1;  // ORT_OP_ATTR_INT

// F(name, position, result, parameters...); enumerations are passed as int.
#define ARCTUNE_ORT_FUNCTIONS(F)                                                                   \
  F(CreateStatus, 0, Status*, int, const char*)                                                    \
  F(GetErrorMessage, 2, const char*, const Status*)                                                \
  F(CreateCustomOpDomain, 26, Status*, const char*, Domain**)                                      \
  F(CustomOpDomain_Add, 27, Status*, Domain*, const CustomOp*)                                     \
  F(AddCustomOpDomain, 28, Status*, SessionOptions*, Domain*)                                      \
  F(GetTensorMutableData, 51, Status*, Value*, void**)                                             \
  F(CreateTensorTypeAndShapeInfo, 57, Status*, TypeAndShape**)                                     \
  F(SetTensorElementType, 58, Status*, TypeAndShape*, int)                                         \
  F(SetDimensions, 59, Status*, TypeAndShape*, const int64_t*, size_t)                             \
  F(GetTensorElementType, 60, Status*, const TypeAndShape*, int*)                                  \
  F(GetDimensionsCount, 61, Status*, const TypeAndShape*, size_t*)                                 \
  F(GetDimensions, 62, Status*, const TypeAndShape*, int64_t*, size_t)                             \
  F(GetSymbolicDimensions, 63, Status*, const TypeAndShape*, const char**, size_t)                 \
  F(GetTensorTypeAndShape, 65, Status*, const Value*, TypeAndShape**)                              \
  F(KernelInfoGetAttribute_float, 85, Status*, const KernelInfo*, const char*, float*)             \
  F(KernelInfoGetAttribute_int64, 86, Status*, const KernelInfo*, const char*, int64_t*)           \
  F(KernelInfoGetAttribute_string, 87, Status*, const KernelInfo*, const char*, char*, size_t*)    \
  F(KernelContext_GetInput, 90, Status*, const KernelContext*, size_t, const Value**)              \
  F(KernelContext_GetOutput, 91, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  F(ReleaseStatus, 93, void, Status*)                                                              \
  F(ReleaseTensorTypeAndShapeInfo, 99, void, TypeAndShape*)                                        \
  F(KernelInfoGetAttributeArray_float, 162, Status*, const KernelInfo*, const char*, float*,       \
    size_t*)                                                                                       \
  F(KernelInfoGetAttributeArray_int64, 163, Status*, const KernelInfo*, const char*, int64_t*,     \
    size_t*)                                                                                       \
  F(KernelContext_GetGPUComputeStream, 193, Status*, const KernelContext*, void**)                 \
  F(KernelInfo_GetInputCount, 230, Status*, const KernelInfo*, size_t*)                            \
  F(KernelInfo_GetOutputCount, 231, Status*, const KernelInfo*, size_t*)                           \
  F(KernelInfo_GetOutputName, 233, Status*, const KernelInfo*, size_t, char*, size_t*)             \
  F(ShapeInferContext_GetInputTypeShape, 268, Status*, const InferContext*, size_t,                \
    TypeAndShape**)                                                                                \
  F(ShapeInferContext_GetAttribute, 269, Status*, const InferContext*, const char*,                \
    const OpAttribute**)                                                                           \
  F(ShapeInferContext_SetOutputTypeShape, 270, Status*, const InferContext*, size_t,               \
    const TypeAndShape*)                                                                           \
  F(SetSymbolicDimensions, 271, Status*, TypeAndShape*, const char**, size_t)                      \
  F(ReadOpAttr, 272, Status*, const OpAttribute*, int, void*, size_t, size_t*)                     \
  F(KernelContext_ParallelFor, 274, Status*, const KernelContext*, void (*)(void*, size_t),        \
    size_t, size_t, void*)

using Slot = void (*)();

struct Api {
  explicit Api(const Slot* slots) : slots(slots) {}

  const Slot* slots;
#define ARCTUNE_ORT_MEMBER(name, position, result, ...) \
  result (*name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(slots[position]);
  ARCTUNE_ORT_FUNCTIONS(ARCTUNE_ORT_MEMBER)
#undef ARCTUNE_ORT_MEMBER
};

struct ApiBase {
  const Slot* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  Slot CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Slot KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Slot* api, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  Status* (*InferOutputShapeFn)(const CustomOp*, InferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  Slot GetMayInplace;
  Slot ReleaseMayInplace;
  Slot GetAliasMap;
  Slot ReleaseAliasMap;
};

}  // namespace arctune::ort
