// Validation and output shapes. Every message names the op, the argument, what was expected and
// what came.
#pragma once

#include <string>
#include <vector>

#include "core/op.h"

namespace arctune {

// A call with no tensors yet. Checks the attributes, and expands a variadic op by them.
Call call_of(const Op& op, const Attributes& attributes);

// Of the first `count` inputs.
void check_input_types(const Call& call, size_t count = SIZE_MAX);

// Types, then shapes.
void check_inputs(const Call& call);

// Each output has its inferred type and shape, and overlaps no tensor that it must not.
void check_outputs(const Call& call);

// `like` is the type of the input that the output's type follows, if it follows one.
DType output_type(const Output& output, DType like);
DType output_type(const Call& call, const Output& output);
std::vector<int64_t> output_shape(const Call& call, const Output& output);

// For the ops' own checks.
[[noreturn]] void reject(const Call& call, const char* argument, const std::string& expected,
                         const std::string& got);
void expect_rank(const Call& call, int input, int rank);
void expect_min_rank(const Call& call, int input, int rank);
void expect_shape(const Call& call, int input, Shape shape);
void expect_same_shape(const Call& call, int input, int other);
void expect_one_per_row(const Call& call, int input);  // [...] or [..., 1], for input 0 [..., D]
void expect_one_element(const Call& call, int input);
void expect_rows_of(const Call& call, int table, int rows, int values);  // [N, ...], [K], [K, ...]

// As a limit: the range is that of all ranks' classes.
constexpr int64_t kHeldByOneRank = -1;

// For a value of `input` outside [0, limit).
std::string out_of_range_message(const Op& op, int input, int64_t position, int64_t value,
                                 int64_t limit);

// Raises that message for the first such value. Reads host memory.
void expect_in_range(const Call& call, int input, int64_t limit, const int64_t* ignored = nullptr);

}  // namespace arctune
