// Runs the model that make_model.py writes, and checks its ArcFace loss against the formula.
// usage: margin_loss MODEL.onnx
#include <arctune.h>
#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <iostream>
#include <vector>

constexpr int64_t kRows = 2, kClasses = 3;

double expected_loss(const float* cosines, int64_t label) {
  const double target = 64 * std::cos(std::acos(cosines[label]) + 0.5);
  double sum = 0;
  for (int64_t i = 0; i < kClasses; ++i) sum += std::exp(i == label ? 0 : 64 * cosines[i] - target);
  return std::log(sum);
}

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: margin_loss MODEL.onnx");
  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(ARCTUNE_LIBRARY);  // the path of libarctune.so
  Ort::Session session(env, argv[1], options);

  std::vector<float> cosines = {0.8f, 0.3f, 0.45f, 0.1f, 0.5f, -0.2f};
  std::vector<int64_t> labels = {0, 1};
  const int64_t shape[] = {kRows, kClasses};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const Ort::Value inputs[] = {
      Ort::Value::CreateTensor(memory, cosines.data(), cosines.size(), shape, 2),
      Ort::Value::CreateTensor(memory, labels.data(), labels.size(), shape, 1)};
  const char* input_names[] = {"cosines", "labels"};
  const char* output_names[] = {"loss"};
  const auto outputs = session.Run(Ort::RunOptions(), input_names, inputs, 2, output_names, 1);
  // On the CPU a bad label throws. A CUDA kernel cannot, and leaves its complaint here.
  if (const char* fault = arctune_take_fault()) throw std::runtime_error(fault);

  for (int64_t row = 0; row < kRows; ++row) {
    const float loss = outputs[0].GetTensorData<float>()[row];
    const double expected = expected_loss(&cosines[row * kClasses], labels[row]);
    std::cout << "loss " << loss << ", expected " << expected << "\n";
    if (!(std::abs(loss - expected) <= 1e-4 * expected)) throw std::runtime_error("wrong loss");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
