// Drives a bundle. All the mathematics is in its graphs: this only moves data.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "learner/arctune_learner.h"
#include "learner/files.h"
#include "learner/graph.h"

namespace arctune::learner {

using Inputs = std::vector<ArctuneInput>;

class Driver {
 public:
  // `state_path` may be empty.
  Driver(const ort::ApiBase* base, const std::string& folder, const std::string& state_path,
         Placement placement);

  void predict(const Inputs& inputs, int32_t top, ArctuneGuess* guesses) const;
  void add(const Inputs& inputs, const char* const* labels);
  void remove(const std::string& name);
  void train(ArctuneProgress progress, void* context);
  void save();

  // A change makes a new one, so readers need no lock while they use it.
  struct State {
    Pool tensors;
    std::vector<const char*> slots;  // their classes; empty for a vacant one
    int64_t examples;
  };
  std::shared_ptr<const State> current() const;

 private:
  class Change;

  Graph load(const char* name, Placement placement) const;
  // Embeds the rows part by part into `pool`, and calls `each(first row, rows)` after each part.
  void embed(const Inputs& inputs, Pool& pool,
             const std::function<void(int64_t, int64_t)>& each) const;
  Value encode(const std::vector<const char*>& slots) const;
  void commit(Pool pool);
  void publish(Pool tensors);

  const Runtime runtime_;
  const Manifest manifest_;
  const std::string state_path_;
  const Graph frozen_, embed_, step_, score_, add_, forget_, settle_, start_;

  std::mutex changing_, saving_;
  std::string checksum_;  // of the state's file, as last read or saved
  std::atomic<std::thread::id> changer_{};
  std::set<std::string> names_;  // every class's so far, for callers to point at
  mutable std::mutex swapping_;
  std::shared_ptr<const State> state_;
};

}  // namespace arctune::learner
