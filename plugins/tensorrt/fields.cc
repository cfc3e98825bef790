#include "tensorrt/fields.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <numeric>
#include <sstream>

#include "tensorrt/error.h"

namespace arctune::tensorrt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

struct OwnField {
  const char* name;
  int64_t Settings::* value;
  bool on_nodes;
};

constexpr OwnField kOwnFields[] = {{"plugin_format", &Settings::format, false},
                                   {"plugin_inputs", &Settings::inputs, true},
                                   {"plugin_outputs", &Settings::outputs, true},
                                   {"plugin_in_place", &Settings::in_place, true},
                                   {"plugin_workspace", &Settings::workspace, false}};

// "name=value,...", for the integers that the ONNX parser cuts to 32 bits.
constexpr char kIntegers[] = "plugin_integers";

[[noreturn]] void reject(const ArctuneOpInfo& op, const std::string& name,
                         const std::string& problem) {
  throw std::runtime_error(std::string(op.name) + ": " + name + ": " + problem);
}

// An engine does not promise to align a field's data.
template <class T>
T load(const PluginField& field) {
  T value;
  std::memcpy(&value, field.data, sizeof value);
  return value;
}

int64_t read_integer(const ArctuneOpInfo& op, const PluginField& field) {
  if (field.data && field.length == 1) {
    if (field.type == PluginFieldType::kINT32) return load<int32_t>(field);
    if (field.type == PluginFieldType::kINT64) return load<int64_t>(field);
  }
  if (field.data && field.length > 0 && field.type == PluginFieldType::kCHAR) {
    const char* text = static_cast<const char*>(field.data);
    const char* end = text + strnlen(text, field.length);
    int64_t value;
    const auto [stop, error] = std::from_chars(text, end, value);
    if (error == std::errc() && stop == end) return value;
  }
  reject(op, field.name, "expected one integer");
}

double read_real(const ArctuneOpInfo& op, const PluginField& field) {
  if (field.data && field.length == 1) {
    if (field.type == PluginFieldType::kFLOAT32) return load<float>(field);
    if (field.type == PluginFieldType::kFLOAT64) return load<double>(field);
  }
  reject(op, field.name, "expected one float");
}

void read_field(const PluginField& field, Settings& settings) {
  const ArctuneOpInfo& op = *settings.info;
  const std::string name = field.name ? field.name : "";
  for (const OwnField& own : kOwnFields) {
    if (name != own.name) continue;
    settings.*own.value = read_integer(op, field);
    if (settings.format == kFormat) return;
    reject(op, name,
           "expected " + std::to_string(kFormat) + ", got " + std::to_string(settings.format) +
               "; upgrade arctune or rebuild the engine");
  }
  for (int i = 0; i < op.attribute_count; ++i) {
    if (name != op.attributes[i].name) continue;
    if (op.attributes[i].is_real) {
      settings.attributes[i].real = read_real(op, field);
    } else {
      settings.attributes[i].integer = read_integer(op, field);
    }
    return;
  }
  reject(op, name, "unknown field; upgrade arctune or rebuild the engine");
}

void widen(const PluginField& field, Settings& settings) {
  const ArctuneOpInfo& op = *settings.info;
  if (field.type != PluginFieldType::kCHAR) reject(op, kIntegers, "expected text");
  if (!field.data || field.length <= 0) return;
  const char* text = static_cast<const char*>(field.data);
  std::istringstream entries(std::string(text, strnlen(text, field.length)));
  for (std::string entry; std::getline(entries, entry, ',');) {
    const std::string name = entry.substr(0, entry.find('='));
    const std::string number = entry.substr(std::min(name.size() + 1, entry.size()));
    const std::vector<ArctuneAttribute> cut = settings.attributes;
    read_field(
        {name.c_str(), number.data(), PluginFieldType::kCHAR, static_cast<int32_t>(number.size())},
        settings);
    for (int i = 0; i < op.attribute_count; ++i) {
      if (name != op.attributes[i].name) continue;
      if (static_cast<uint32_t>(settings.attributes[i].integer ^ cut[i].integer)) {
        reject(op, name, std::string("differs from its value in ") + kIntegers);
      }
    }
  }
}

template <class Info>
int64_t required_mask(const Info* tensors, int count) {
  int64_t mask = 0;
  for (int i = 0; i < count; ++i) mask |= int64_t{!tensors[i].optional} << i;
  return mask;
}

void check_mask(const ArctuneOpInfo& op, const char* name, int64_t mask, int64_t required,
                int count) {
  if (mask >> count == 0 && (mask & required) == required) return;
  reject(op, name,
         "expected a mask of " + std::to_string(count) + " bits that includes " +
             std::to_string(required) + ", got " + std::to_string(mask));
}

// The positions of the mask's bits, or all `count` positions if it is 0.
std::vector<int> slots_of(int64_t mask, int count) {
  std::vector<int> positions(mask ? 0 : count);
  std::iota(positions.begin(), positions.end(), 0);
  for (int i = 0; mask >> i; ++i) {
    if (mask >> i & 1) positions.push_back(i);
  }
  return positions;
}

PluginFieldType type_of(const ArctuneAttributeInfo& attribute, PluginFieldType real) {
  return attribute.is_real ? real : PluginFieldType::kINT64;
}

}  // namespace

Settings::Settings(const char* name, int32_t op, const nvinfer1::PluginFieldCollection* fields)
    : name(name), op(op), info(arctune_op_info(op)) {
  for (int i = 0; i < info->attribute_count; ++i) {
    attributes.push_back(info->attributes[i].default_value);
  }
  const PluginField* integers = nullptr;
  for (int i = 0; fields && i < fields->nbFields; ++i) {
    const PluginField& field = fields->fields[i];
    if (field.name && std::strcmp(field.name, kIntegers) == 0) {
      integers = &field;
    } else {
      read_field(field, *this);
    }
  }
  if (integers) widen(*integers, *this);
  check(arctune_op_info_for(op, attributes.data(), &info));

  if (info->group_attribute >= 0) {  // It skips no tensor, and may have more than a mask has bits.
    check_mask(*info, "plugin_inputs", inputs, 0, 0);
    check_mask(*info, "plugin_outputs", outputs, 0, 0);
    return;
  }
  const int64_t required_inputs = required_mask(info->inputs, info->input_count);
  const int64_t required_outputs = required_mask(info->outputs, info->output_count);
  if (outputs == 0) outputs = required_outputs;
  if (inputs != 0) check_mask(*info, "plugin_inputs", inputs, required_inputs, info->input_count);
  check_mask(*info, "plugin_outputs", outputs, required_outputs, info->output_count);
}

std::vector<PluginField> Settings::node_fields(int32_t op) {
  const ArctuneOpInfo& info = *arctune_op_info(op);
  std::vector<PluginField> fields;
  for (const OwnField& own : kOwnFields) {
    if (own.on_nodes) fields.emplace_back(own.name, nullptr, PluginFieldType::kINT64, 1);
  }
  for (int i = 0; i < info.attribute_count; ++i) {
    const ArctuneAttributeInfo& attribute = info.attributes[i];
    fields.emplace_back(attribute.name, nullptr, type_of(attribute, PluginFieldType::kFLOAT32), 1);
  }
  fields.emplace_back(kIntegers, nullptr, PluginFieldType::kCHAR, 1);
  return fields;
}

std::vector<PluginField> Settings::stored_fields() const {
  std::vector<PluginField> fields;
  for (const OwnField& own : kOwnFields) {
    fields.emplace_back(own.name, &(this->*own.value), PluginFieldType::kINT64, 1);
  }
  for (int i = 0; i < info->attribute_count; ++i) {
    const ArctuneAttributeInfo& attribute = info->attributes[i];
    fields.emplace_back(attribute.name, &attributes[i],
                        type_of(attribute, PluginFieldType::kFLOAT64), 1);
  }
  return fields;
}

std::vector<int> Settings::input_slots(int count) const {
  std::vector<int> slots = slots_of(inputs, info->input_count);
  const int most = static_cast<int>(slots.size());
  const bool exact = inputs || info->group_attribute >= 0;
  if (count < 1 || count > most || (exact && count < most)) {
    reject(*info, "inputs",
           (exact ? "expected " : "expected 1 to ") + std::to_string(most) + ", got " +
               std::to_string(count));
  }
  slots.resize(count);
  return slots;
}

std::vector<int> Settings::output_slots() const { return slots_of(outputs, info->output_count); }

}  // namespace arctune::tensorrt
