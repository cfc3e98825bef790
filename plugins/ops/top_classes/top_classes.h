#pragma once

#include "core/op.h"

namespace arctune {
namespace top_classes {

enum { kEmbedding, kCentres, kScale, kCodes, kSteps };
enum { kScores, kClasses };
enum { kCount, kSubCentres, kFirstClass };

}  // namespace top_classes

namespace cpu {
void top_classes(const Call&, const Context&);
}

}  // namespace arctune
