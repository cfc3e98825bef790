// Holds plugins/onnxruntime/api.h to ONNX Runtime's official header. It passes if it compiles.
#include <onnxruntime_c_api.h>

#include <cstddef>
#include <cstdio>
#include <type_traits>

#include "onnxruntime/api.h"

namespace {

using namespace arctune::ort;

// An official type as api.h spells it.
template <class T>
struct Spelling {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == 4);
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};

template <class T>
using Ours = typename Spelling<T>::type;

template <class T>
struct Spelling<const T> {
  using type = const Ours<T>;
};

template <class T>
struct Spelling<T*> {
  using type = Ours<T>*;
};

template <class Result, class... Parameters>
struct Spelling<Result(Parameters...)> {
  using type = Ours<Result>(Ours<Parameters>...);
};

template <class Result, class... Parameters>
struct Spelling<Result(Parameters...) noexcept> : Spelling<Result(Parameters...)> {};

#define SPELL(official, ours) \
  template <>                 \
  struct Spelling<official> { \
    using type = ours;        \
  };
SPELL(OrtApi, Slot)
SPELL(OrtCustomOp, CustomOp)
SPELL(OrtCustomOpDomain, Domain)
SPELL(OrtKernelContext, KernelContext)
SPELL(OrtKernelInfo, KernelInfo)
SPELL(OrtOpAttr, OpAttribute)
SPELL(OrtSessionOptions, SessionOptions)
SPELL(OrtShapeInferContext, InferContext)
SPELL(OrtStatus, Status)
SPELL(OrtTensorTypeAndShapeInfo, TypeAndShape)
SPELL(OrtValue, Value)
SPELL(OrtAllocator, Allocator)
SPELL(OrtCUDAProviderOptionsV2, CudaOptions)
SPELL(OrtEnv, Env)
SPELL(OrtIoBinding, IoBinding)
SPELL(OrtMemoryInfo, MemoryInfo)
SPELL(OrtRunOptions, RunOptions)
SPELL(OrtSession, Session)

// const does not change how a pointer is passed.
template <class T>
struct Unqualified {
  using type = T;
};

template <class T>
struct Unqualified<T*> {
  using type = typename Unqualified<std::remove_const_t<T>>::type*;
};

template <class Result, class... Parameters>
struct Unqualified<Result(Parameters...)> {
  using type = typename Unqualified<Result>::type(typename Unqualified<Parameters>::type...);
};

template <class Official, class Declared>
constexpr bool kMatches = std::is_same_v<typename Unqualified<Ours<Official>>::type,
                                         typename Unqualified<Declared>::type>;

#define CHECK_FUNCTION(name, position, ...)                                \
  static_assert(offsetof(OrtApi, name) == position * sizeof(Slot), #name); \
  static_assert(kMatches<decltype(OrtApi::name), decltype(Api::name)>, #name);
ARCTUNE_ORT_FUNCTIONS(CHECK_FUNCTION)

// A member that is declared as a bare Slot stays null, so only its place counts.
#define CHECK_MEMBER(type, name)                                               \
  static_assert(offsetof(Ort##type, name) == offsetof(type, name), #name);     \
  static_assert(std::is_same_v<decltype(type::name), Slot> ||                  \
                    kMatches<decltype(Ort##type::name), decltype(type::name)>, \
                #name);
CHECK_MEMBER(ApiBase, GetApi)
CHECK_MEMBER(ApiBase, GetVersionString)
CHECK_MEMBER(CustomOp, version)
CHECK_MEMBER(CustomOp, CreateKernel)
CHECK_MEMBER(CustomOp, GetName)
CHECK_MEMBER(CustomOp, GetExecutionProviderType)
CHECK_MEMBER(CustomOp, GetInputType)
CHECK_MEMBER(CustomOp, GetInputTypeCount)
CHECK_MEMBER(CustomOp, GetOutputType)
CHECK_MEMBER(CustomOp, GetOutputTypeCount)
CHECK_MEMBER(CustomOp, KernelCompute)
CHECK_MEMBER(CustomOp, KernelDestroy)
CHECK_MEMBER(CustomOp, GetInputCharacteristic)
CHECK_MEMBER(CustomOp, GetOutputCharacteristic)
CHECK_MEMBER(CustomOp, GetInputMemoryType)
CHECK_MEMBER(CustomOp, GetVariadicInputMinArity)
CHECK_MEMBER(CustomOp, GetVariadicInputHomogeneity)
CHECK_MEMBER(CustomOp, GetVariadicOutputMinArity)
CHECK_MEMBER(CustomOp, GetVariadicOutputHomogeneity)
CHECK_MEMBER(CustomOp, CreateKernelV2)
CHECK_MEMBER(CustomOp, KernelComputeV2)
CHECK_MEMBER(CustomOp, InferOutputShapeFn)
CHECK_MEMBER(CustomOp, GetStartVersion)
CHECK_MEMBER(CustomOp, GetEndVersion)
CHECK_MEMBER(CustomOp, GetMayInplace)
CHECK_MEMBER(CustomOp, ReleaseMayInplace)
CHECK_MEMBER(CustomOp, GetAliasMap)
CHECK_MEMBER(CustomOp, ReleaseAliasMap)

static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(kRequiredTensor == INPUT_OUTPUT_REQUIRED);
static_assert(kOptionalTensor == INPUT_OUTPUT_OPTIONAL);
static_assert(kVariadicTensor == INPUT_OUTPUT_VARIADIC);
static_assert(kIntegerAttribute == ORT_OP_ATTR_INT);
static_assert(kDeviceMemory == OrtMemTypeDefault);
static_assert(kDeviceAllocator == OrtDeviceAllocator);
static_assert(kLogWarnings == ORT_LOGGING_LEVEL_WARNING);
static_assert(kLogFatal == ORT_LOGGING_LEVEL_FATAL);

// The comparison can fail.
static_assert(!kMatches<decltype(OrtApi::GetDimensions), decltype(Api::GetDimensionsCount)>);

}  // namespace

int main() { std::printf("api.h agrees with the header of API version %d\n", ORT_API_VERSION); }
