// Records a step as a list of native calls on memory that stays where it is, and replays it in one parallel region.
//
// Our own ops add their kernels through `launch`. Every other op is seen by an observer of torch's dispatcher.
#include "recording.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <unordered_map>

#include "threads.h"

namespace mixpass {
namespace {

using at::Tensor;
using c10::IValue;

constexpr std::string_view OWN_OPS = C10_STRINGIZE(OP_NAMESPACE) "::", PYTHON_OPS = "mixpass::";
constexpr char CALL_BACK[] = "mixpass_cpu::call_back";
// Another library's kernel with more bytes than this runs between two regions, where it has torch's threads.
constexpr size_t MOST_SERIAL_BYTES = 512 << 10;

bool starts_with(std::string_view name, std::string_view prefix) { return name.substr(0, prefix.size()) == prefix; }

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (Tensor& tensor : tensors_in(value.toListRef())) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

bool needs_threads(const std::vector<Tensor>& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.nbytes();
  return bytes > MOST_SERIAL_BYTES;
}

class Recording {
 public:
  Index depth = 0;      // of the op that is running. Only those that the step itself calls are recorded.
  std::string problem;  // An observer cannot throw.

  // A buffer that the step has let go is used again, so that all layers work in the same few.
  Tensor allocate(c10::IntArrayRef shape, c10::IntArrayRef strides, at::ScalarType dtype) {
    const size_t bytes = at::detail::computeStorageNbytes(shape, strides, c10::elementSize(dtype));
    auto& alike = buffers_[bytes];
    auto free = std::find_if(alike.begin(), alike.end(), [](const auto& each) { return each.use_count() == 1; });
    Tensor tensor = at::detail::empty_strided_cpu(shape, strides, dtype);
    if (free == alike.end()) {
      alike.push_back(tensor.storage()), bytes_ += bytes;
    } else {
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(*free);
    }
    return tensor;
  }

  void add(std::function<void()> call, bool outside = false) {
    std::vector<Run>& runs = pieces_.back();
    if (runs.empty() || runs.back().outside != outside) runs.push_back({outside, {}});
    runs.back().calls.push_back(std::move(call));
    bytes_ += CALL_BYTES;
  }

  void hold(c10::ArrayRef<IValue> arguments) {
    for (const Tensor& tensor : tensors_in(arguments)) {
      if (!owns(tensor)) held_.push_back(tensor.storage());
    }
  }

  // Views and bare allocations need no replay. Any other result is computed anew, and copied to where it first was.
  void add_op(const c10::OperatorHandle& op, std::vector<IValue> arguments, const std::vector<IValue>& outputs) {
    std::vector<Tensor> inputs = tensors_in(arguments), results = tensors_in(outputs);
    const std::string& name = op.schema().name();
    const bool gives_number = std::any_of(outputs.begin(), outputs.end(), std::mem_fn(&IValue::isScalar));
    if (gives_number && !starts_with(name, "aten::sym_")) problem = name;  // Those give sizes.
    bool computes = op.schema().is_mutable() || outputs.empty();
    for (Tensor& result : results) {
      const auto aliases = [&](const Tensor& input) { return input.is_alias_of(result); };
      if (std::any_of(inputs.begin(), inputs.end(), aliases)) {
        result.reset();
      } else {
        computes = true, bytes_ += result.nbytes();
        inputs.push_back(result), held_.push_back(result.storage());
      }
    }
    if (!computes || name.find("empty") != std::string::npos) return;
    for (IValue& argument : arguments) {
      if (argument.isTensor() && owns(argument.toTensor())) argument = borrowed(argument.toTensor());
    }
    const auto call = [op, arguments, results] {
      std::vector<IValue> stack = arguments;
      op.callBoxed(stack);
      const std::vector<Tensor> fresh = tensors_in(stack);
      for (size_t i = 0; i < results.size(); ++i) {
        if (results[i].defined()) overwrite(results[i], fresh.at(i));
      }
    };
    add(call, needs_threads(inputs));
  }

  void cut() { pieces_.emplace_back(); }

  void replay(Index piece) const {
    const at::AutoDispatchBelowADInplaceOrView no_gradients;
    for (const Run& run : pieces_.at(piece)) {
      const auto work = [&] {
        for (const auto& call : run.calls) call();
      };
      run.outside ? work() : in_one_region(work);
    }
  }

  Index bytes() const { return bytes_; }

 private:
  static constexpr Index CALL_BYTES = 1024;  // generous, for its arguments

  struct Run {
    bool outside;
    std::vector<std::function<void()>> calls;
  };

  bool owns(const Tensor& tensor) const {
    const auto alike = tensor.defined() ? buffers_.find(tensor.storage().nbytes()) : buffers_.end();
    const auto holds = [&](const c10::Storage& buffer) { return buffer.is_alias_of(tensor.storage()); };
    return alike != buffers_.end() && std::any_of(alike->second.begin(), alike->second.end(), holds);
  }

  // The same memory, without keeping its buffer from being used again.
  static Tensor borrowed(const Tensor& tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options());
  }

  static void overwrite(const Tensor& result, const Tensor& fresh) {
    TORCH_CHECK(fresh.sizes() == result.sizes(), "a step whose shapes depend on its values cannot be replayed");
    if (result.is_contiguous() && fresh.is_contiguous()) {
      std::memcpy(result.data_ptr(), fresh.const_data_ptr(), result.nbytes());
    } else {
      result.copy_(fresh);
    }
  }

  std::vector<std::vector<Run>> pieces_{1};                        // Python runs between them.
  std::unordered_map<size_t, std::vector<c10::Storage>> buffers_;  // by their bytes
  std::vector<c10::Storage> held_;
  Index bytes_ = 0;
};

thread_local Recording* current = nullptr;

// The recording, if the step itself has called the op that is running.
Recording* recording_this_op() { return current && current->depth == 1 ? current : nullptr; }

struct Arguments : at::ObserverContext {
  std::vector<IValue> values;
};

// The ops that are written in Python are looked through.
std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if (!current || starts_with(name, PYTHON_OPS) || name == CALL_BACK) return nullptr;
  auto arguments = std::make_unique<Arguments>();
  if (++current->depth == 1) arguments->values.assign(call.inputs().begin(), call.inputs().end());
  return arguments;
}

void on_end(const at::RecordFunction& call, at::ObserverContext* context) {
  if (!context || --current->depth > 0) return;
  std::vector<IValue>& arguments = static_cast<Arguments*>(context)->values;
  if (starts_with(call.name(), OWN_OPS)) return current->hold(arguments);
  try {
    const auto op = c10::Dispatcher::singleton().findOp(call.operator_name().value());
    current->add_op(op.value(), std::move(arguments), call.outputs());
  } catch (const std::exception&) {
    current->problem = call.name();
  }
}

// A tensor owns the recording, so that Python can hold it.
void delete_recording(void* recording) { delete static_cast<Recording*>(recording); }

Recording& recording_of(const Tensor& owner) {
  TORCH_CHECK_VALUE(owner.storage().data_ptr().get_deleter() == delete_recording, "it must come from record");
  return *static_cast<Recording*>(owner.storage().data_ptr().get_context());
}

void call_back() {
  std::vector<IValue> stack;
  c10::Dispatcher::singleton().findSchemaOrThrow(CALL_BACK, "").callBoxed(stack);
}

// It calls Python, and not the other way round, so that no interrupt can come between it and its clean-up.
std::tuple<Tensor, Index, std::string> record_op() {
  TORCH_CHECK(!current, "this thread is recording a step already");
  Recording* recording = new Recording;
  Tensor owner = at::for_blob(recording, {0}).context(recording, delete_recording).options(at::kByte).make_tensor();
  const auto observer = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                       .needsInputs(true)
                                                       .needsOutputs(true)
                                                       .scopes({at::RecordScope::FUNCTION}));
  const auto stop = c10::make_scope_exit([&] { at::removeCallback(observer), current = nullptr; });
  current = recording;
  call_back();
  return {std::move(owner), recording->bytes(), recording->problem};
}

void cut_recording_op() {
  TORCH_CHECK(recording_this_op(), "no step is being recorded");
  current->cut();
  call_back();
}

void replay_op(const Tensor& owner, Index piece) { recording_of(owner).replay(piece); }

Tensor allocate_op(c10::IntArrayRef shape, c10::IntArrayRef strides, at::ScalarType dtype) {
  TORCH_CHECK(recording_this_op(), "no step is being recorded");
  return current->allocate(shape, strides, dtype);
}

// In the C calling conventions, a function ignores any arguments after its own.
template <size_t... I>
void call_with(Index address, const std::vector<Index>& arguments, std::index_sequence<I...>) {
  reinterpret_cast<void (*)(decltype(Index(I))...)>(address)(arguments[I]...);
}

// Adds a C function of addresses and 64-bit integers, which the caller has just run on `tensors`.
void add_function_op(Index address, std::vector<Index> arguments, at::TensorList tensors) {
  constexpr size_t FEW = 24, MOST = 512;
  TORCH_CHECK(recording_this_op(), "no step is being recorded");
  if (arguments.size() > MOST) current->problem = "a kernel with too many arguments";
  arguments.resize(arguments.size() > FEW ? MOST : FEW);
  const auto call = [address, arguments] {
    if (arguments.size() == FEW) return call_with(address, arguments, std::make_index_sequence<FEW>{});
    call_with(address, arguments, std::make_index_sequence<MOST>{});
  };
  current->add(call, needs_threads(tensors.vec()));
}

NAMED_LIBRARY(OP_NAMESPACE, library) {
  library.def("record", record_op);
  library.def("cut_recording", cut_recording_op);
  library.def("replay", replay_op);
  library.def("allocate", allocate_op);
  library.def("add_function", add_function_op);
}

}  // namespace

Tensor empty(c10::IntArrayRef shape, at::ScalarType dtype) {
  Tensor tensor = at::detail::empty_cpu(shape, dtype);
  return recording_this_op() ? current->allocate(shape, tensor.strides(), dtype) : tensor;
}

void launch(std::function<void()> kernel) {
  kernel();
  if (recording_this_op()) current->add(std::move(kernel));
}

}  // namespace mixpass
