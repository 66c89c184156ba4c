// What the ops need in order to be part of a recorded step.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace mixpass {

// An op's result. While a step is recorded, its memory belongs to the recording.
at::Tensor empty(c10::IntArrayRef shape, at::ScalarType dtype);

// Runs a kernel now, and in each replay of the step that is being recorded. It holds its arguments by address.
void launch(std::function<void()> kernel);

}  // namespace mixpass

// torch's macros would not expand the name.
#define NAMED_LIBRARY(name, library) TORCH_LIBRARY_FRAGMENT(name, library)
