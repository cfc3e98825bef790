/* Learns on a device, from a folder that `arctune bundle` wrote. See docs/device.md.
 *
 * Functions that return a string return NULL on success, else a message that stays valid until the
 * calling thread's next call. One that fails changes nothing.
 *
 * Threads may share a learner. Predicting and saving never wait for training, and see the state
 * from before it. Adding, removing and training wait for each other. */
#ifndef ARCTUNE_LEARNER_H_
#define ARCTUNE_LEARNER_H_

#include "arctune.h"

#ifdef __cplusplus
extern "C" {
#endif

struct OrtApiBase;

typedef struct ArctuneLearner ArctuneLearner;

/* Zeros are the defaults. */
typedef struct ArctuneLearnerOptions {
  const char* device; /* "cpu", "cuda" or "cuda:N" */
  int32_t threads;    /* of one run on the CPU; by default one for each core */
  int32_t stock_ops;  /* 1 leaves arctune's kernels out */
} ArctuneLearnerOptions;

/* One of the model's inputs, dense and in host memory. Its first axis counts the rows. */
typedef struct ArctuneInput {
  const char* name; /* may be NULL if the model has one input */
  const void* data;
  int32_t type; /* ONNX's TensorProto.DataType: 1 is float32, and 7 int64 */
  int32_t rank;
  const int64_t* shape;
} ArctuneInput;

typedef struct ArctuneGuess {
  const char* name; /* valid until the learner is closed; NULL where there are no more classes */
  float score;
  int32_t accepted; /* 1 for a row's best class, if that reaches its threshold */
} ArctuneGuess;

/* Called on the training thread after each step. Anything but 0 cancels the training. */
typedef int32_t (*ArctuneProgress)(void* context, int64_t done, int64_t steps, float loss);

/* `runtime` is what the application's OrtGetApiBase() returns. `state` is the file that saving
 * writes: if it exists, the learner goes on from it. `state` and `options` may be NULL. */
ARCTUNE_EXPORT const char* arctune_learner_open(const struct OrtApiBase* runtime,
                                                const char* bundle, const char* state,
                                                const ArctuneLearnerOptions* options,
                                                ArctuneLearner** learner);

/* Does not save. No other call on the learner may be running. */
ARCTUNE_EXPORT void arctune_learner_close(ArctuneLearner* learner);

/* Writes `top` guesses for each row, the best first. */
ARCTUNE_EXPORT const char* arctune_learner_predict(ArctuneLearner* learner,
                                                   const ArctuneInput* inputs, int32_t input_count,
                                                   int32_t top, ArctuneGuess* guesses);

/* Keeps the rows, with a label for each. They take effect at once. A new name makes a new class. */
ARCTUNE_EXPORT const char* arctune_learner_add(ArctuneLearner* learner, const ArctuneInput* inputs,
                                               int32_t input_count, const char* const* labels);

/* Forgets a class and its examples. */
ARCTUNE_EXPORT const char* arctune_learner_remove(ArctuneLearner* learner, const char* name);

/* Trains on the kept examples. Cancelling is no error, and changes nothing. `progress` may be NULL.
 */
ARCTUNE_EXPORT const char* arctune_learner_train(ArctuneLearner* learner, ArctuneProgress progress,
                                                 void* context);

/* Replaces the state's file in one step, and returns once it is on the disk. Fails if another
 * learner has changed the file since this one read or saved it. */
ARCTUNE_EXPORT const char* arctune_learner_save(ArctuneLearner* learner);

/* Returns the number of classes, and writes the names of at most `most`. They stay valid until the
 * learner is closed. */
ARCTUNE_EXPORT int64_t arctune_learner_classes(ArctuneLearner* learner, const char** names,
                                               int64_t most);

/* Returns the number of kept examples. */
ARCTUNE_EXPORT int64_t arctune_learner_examples(ArctuneLearner* learner);

#ifdef __cplusplus
}
#endif

#endif /* ARCTUNE_LEARNER_H_ */
