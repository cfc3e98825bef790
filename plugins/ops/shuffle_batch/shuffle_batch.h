// ShuffleBatch:     Out[i] = X[ShuffleIdx[i]]
// ShuffleBatchGrad: dX[ShuffleIdx[i]] = dOut[i]; of repeats the last wins, and other rows are 0
#pragma once

#include "core/op.h"

namespace arctune {

// All dimensions but the last are rows; a tensor of rank 1 is a column.
struct ShuffleRows {
  explicit ShuffleRows(const Tensor& x)
      : count(x.shape.rank == 1 ? x.shape[0] : x.shape.leading().size()),
        bytes((x.shape.rank == 1 ? 1 : x.shape.last()) * size_of(x.type)) {}

  int64_t count;
  int64_t bytes;  // of one row
};

ARCTUNE_DECLARE_KERNELS(shuffle_batch)
ARCTUNE_DECLARE_KERNELS(shuffle_batch_grad)

}  // namespace arctune
