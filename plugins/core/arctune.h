/* The C interface to arctune's op table. Functions that return a string return NULL on success,
 * else a message that stays valid until the calling thread's next call. All are thread-safe. */
#ifndef ARCTUNE_H_
#define ARCTUNE_H_

#include <stddef.h>
#include <stdint.h>

#define ARCTUNE_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* A dense row-major tensor. */
typedef struct ArctuneTensor {
  void* data;
  int32_t type; /* ONNX's TensorProto.DataType; 0 marks an optional tensor that is left out */
  int32_t rank;
  int64_t* shape;
} ArctuneTensor;

typedef union ArctuneAttribute {
  int64_t integer;
  double real;
} ArctuneAttribute;

/* One call of an op. Each array has one entry for every input, output or attribute that
 * arctune_op_info_for lists. */
typedef struct ArctuneCall {
  int32_t op; /* position in the table */
  const ArctuneTensor* inputs;
  ArctuneTensor* outputs;
  const ArctuneAttribute* attributes;
} ArctuneCall;

/* An output's type: that of input 0, its accumulator type, int64, or as arctune_infer_types says.
 */
enum { ARCTUNE_TYPE_DATA, ARCTUNE_TYPE_ACCUMULATOR, ARCTUNE_TYPE_INT64, ARCTUNE_TYPE_OTHER };

/* An output's shape, from the shape [..., W] of input 0. */
enum {
  ARCTUNE_SHAPE_SAME,      /* [..., W] */
  ARCTUNE_SHAPE_LEADING,   /* [...] */
  ARCTUNE_SHAPE_ROW_COUNT, /* [product of ...], or [W] when input 0 has rank 1 */
  ARCTUNE_SHAPE_ONE,       /* [1] */
  ARCTUNE_SHAPE_OTHER      /* only its ArctuneShapeInfo tells */
};

/* What a part of an output's shape is, and what its `source` means. */
enum {
  ARCTUNE_PART_AXES,      /* that input's dimensions [begin, end); negatives count from the back */
  ARCTUNE_PART_ROWS,      /* the product of that input's dimensions but the last, or its only one */
  ARCTUNE_PART_ATTRIBUTE, /* that attribute's value */
  ARCTUNE_PART_CONSTANT   /* the number itself */
};

enum { ARCTUNE_ALL_AXES = INT32_MAX }; /* as `end`: the input's rank */

typedef struct ArctuneShapePart {
  int32_t kind, source, begin, end;
} ArctuneShapePart;

/* An output's shape: its parts, one after another. */
typedef struct ArctuneShapeInfo {
  int32_t part_count;
  const ArctuneShapePart* parts;
} ArctuneShapeInfo;

typedef struct ArctuneInputInfo {
  const char* name;
  int32_t optional;
} ArctuneInputInfo;

typedef struct ArctuneOutputInfo {
  const char* name;
  int32_t optional;
  int32_t type_rule;
  int32_t shape_rule;
  int32_t may_share; /* the input whose buffer this output may be, or -1 */
} ArctuneOutputInfo;

typedef struct ArctuneAttributeInfo {
  const char* name;
  int32_t is_real;
  ArctuneAttribute default_value;
} ArctuneAttributeInfo;

typedef struct ArctuneOpInfo {
  const char* name;
  int32_t input_count, output_count, attribute_count;
  int32_t updates_state; /* meant to run with each output on the buffer that it may share */
  const ArctuneInputInfo* inputs;
  const ArctuneOutputInfo* outputs;
  const ArctuneAttributeInfo* attributes;
  const ArctuneShapeInfo* shapes; /* one for each output */
  int32_t group_attribute;        /* the attribute that counts a variadic op's groups, or -1 */
} ArctuneOpInfo;

ARCTUNE_EXPORT int32_t arctune_op_count(void);
ARCTUNE_EXPORT const ArctuneOpInfo* arctune_op_info(int32_t op);

/* Checks the attributes, and gives the op as they make it: a variadic op's group of tensors is
 * listed once for each group. Any other op is as arctune_op_info gives it. It is never freed. */
ARCTUNE_EXPORT const char* arctune_op_info_for(int32_t op, const ArctuneAttribute* attributes,
                                               const ArctuneOpInfo** info);

/* The table, the instruction sets, the CUDA build and the dispatch thresholds, as JSON. */
ARCTUNE_EXPORT const char* arctune_describe(void);

ARCTUNE_EXPORT const char* arctune_check_attributes(int32_t op, const ArctuneAttribute* attributes);

/* Checks the types of the first `count` inputs. If they pass, some types suit the others. */
ARCTUNE_EXPORT const char* arctune_check_types(const ArctuneCall* call, int32_t count);

/* Checks the inputs' types alone, and sets the type of every output. */
ARCTUNE_EXPORT const char* arctune_infer_types(const ArctuneCall* call);

/* Checks attributes and inputs, and sets type, rank and shape of every output. Each output's
 * shape must have room for its rank, which is at most max(1, rank of input 0) unless its rule is
 * ARCTUNE_SHAPE_OTHER. Reads no data. */
ARCTUNE_EXPORT const char* arctune_infer(const ArctuneCall* call);

/* Runs on host memory with up to `threads` threads; 0 means one for each core. */
ARCTUNE_EXPORT const char* arctune_run_cpu(const ArctuneCall* call, int32_t threads);

/* Runs on `stream` of `device`, waits, and returns any fault of this call, and of no other. */
ARCTUNE_EXPORT const char* arctune_run_cuda(const ArctuneCall* call, int32_t device, void* stream);

/* Workspace that is enough for these input shapes and for all smaller ones. Needs no GPU. */
ARCTUNE_EXPORT const char* arctune_cuda_workspace_size(const ArctuneCall* call, size_t* bytes);

/* Sets up the current device. After it, arctune_enqueue_cuda neither allocates nor waits, but for
 * the first call that needs cuBLAS, which loads it. */
ARCTUNE_EXPORT const char* arctune_prepare_cuda(void);

/* Launches on `stream` of the current device and returns. The workspace is aligned to 16 bytes.
 * Faults go to arctune_take_fault. */
ARCTUNE_EXPORT const char* arctune_enqueue_cuda(const ArctuneCall* call, void* stream,
                                                void* workspace, size_t workspace_bytes);

/* The first bad label, row or index that a finished CUDA kernel met since the last call, or NULL.
 * Clears the record. Does not wait for the device. */
ARCTUNE_EXPORT const char* arctune_take_fault(void);

/* NULL if this library's kernels can run on `device`, else the reason why not. */
ARCTUNE_EXPORT const char* arctune_check_cuda(int32_t device);

/* Device memory for the outputs of direct calls, and a copy that waits; either side may be host. */
ARCTUNE_EXPORT const char* arctune_cuda_allocate(int32_t device, size_t bytes, void** pointer);
ARCTUNE_EXPORT const char* arctune_cuda_free(int32_t device, void* pointer);
ARCTUNE_EXPORT const char* arctune_cuda_copy(int32_t device, void* to, const void* from,
                                             size_t bytes);
ARCTUNE_EXPORT const char* arctune_cuda_device_of(const void* pointer, int32_t* device);

/* Collectives with NCCL's signatures and type numbers, so that ncclAllGather, ncclAllReduce,
 * ncclGetErrorString and an ncclComm_t will do. Gathers are of bytes and reductions are sums of
 * float32, perhaps in place. Each returns 0 on success. On host memory `stream` is null. */
typedef struct ArctuneCollectives {
  void* communicator;
  int (*all_gather)(const void* own, void* all, size_t count, int type, void* communicator,
                    void* stream);
  int (*all_reduce)(const void* own, void* total, size_t count, int type, int operation,
                    void* communicator, void* stream);
  const char* (*error_string)(int status);
} ArctuneCollectives;

/* The processes that share sharded ops. Collectives that are not needed may be all zeros. */
typedef struct ArctuneGroup {
  int32_t rank, size;
  ArctuneCollectives cpu, cuda;
} ArctuneGroup;

/* Copies `group` under a free `ring_id`. NULL frees the number, once no op is using it. */
ARCTUNE_EXPORT const char* arctune_set_group(int64_t ring_id, const ArctuneGroup* group);

/* For tests and benchmarks, between runs. The names that arctune_describe lists may change. */
ARCTUNE_EXPORT const char* arctune_select_isa(const char* name);
ARCTUNE_EXPORT const char* arctune_set_threshold(const char* name, int64_t value);

#ifdef __cplusplus
}
#endif
#endif /* ARCTUNE_H_ */
