// A stand-in accelerator: PyTorch's PrivateUse1 device, on host memory.
//
// To autograd it is a real device, with a worker thread of its own. Like CUDA, it refuses
// operands on two devices. It counts reads back to the host, and can refuse float64 as MPS does.
// The arithmetic is left to the CPU's kernels.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <set>

using namespace at;
using std::optional;

// Python reads and writes these through ctypes.
extern "C" {
long reads = 0;
int refuses_float64 = 0;
}

namespace {

const auto kType = c10::DeviceType::PrivateUse1;
const Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// What a kernel copies for its own ends is not a read.
thread_local int kernel_depth = 0;
struct InKernel {
  InKernel() { kernel_depth++; }
  ~InKernel() { kernel_depth--; }
};

struct HostAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
} allocator;

// One device, with one stream, on which all work is already done.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  c10::Stream getStream(Device) const override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
  Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};
const bool hooked = (RegisterPrivateUse1HooksInterface(new Hooks), true);

ScalarType supported(optional<ScalarType> wanted) {
  auto dtype = c10::dtype_or_default(wanted);
  bool wide = dtype == kDouble || dtype == kComplexDouble;
  TORCH_CHECK_TYPE(!(wide && refuses_float64), "This device does not support float64.");
  return dtype;
}

Tensor allocate(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device>,
                optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, supported(dtype), format);
}

Tensor allocate_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                        optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, supported(dtype));
}

// The same memory, as a CPU tensor.
Tensor host_view(const Tensor& x) {
  if (x.is_cpu()) return x;
  auto view = from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(kCPU));
  view._set_conj(x.is_conj());
  view._set_neg(x.is_neg());
  return view;
}

const Tensor& resize(const Tensor& x, IntArrayRef sizes, optional<MemoryFormat>) {
  if (x.sizes() == sizes) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = (x.numel() + x.storage_offset()) * x.element_size();
  auto* storage = x.storage().unsafeGetStorageImpl();
  if (needed > storage->nbytes()) {
    auto larger = allocator.allocate(needed);
    if (storage->nbytes()) memcpy(larger.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(needed);
  }
  return x;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (!kernel_depth && target.is_cpu()) reads++;
  if (target.numel()) {
    InKernel in_kernel;
    c10::impl::ExcludeDispatchKeyGuard unseen(
        c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot}));
    host_view(target).copy_(host_view(source));
  }
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (!target.is_cpu()) resize(target, source.sizes(), {});
  return copy_from(source, target, false);
}

Tensor& set_storage(Tensor& x, Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  x.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return x;
}

// As on CUDA, a CPU tensor may take part only as a scalar, or as the index of `x[i]`.
void require_one_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const auto& x : tensors) {
      TORCH_CHECK(!x.defined() || !x.is_cpu() || x.dim() == 0,
                  "Expected all tensors to be on the same device in ", op.schema().name());
    }
  }
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> reading = {"aten::_local_scalar_dense", "aten::equal",
                                                "aten::nonzero", "aten::masked_select"};
  if (!kernel_depth) {
    reads += reading.count(op.schema().name());
    require_one_device(op, stack);
  }
  InKernel in_kernel;
  native::cpu_fallback(op, stack);
}

}  // namespace

REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &allocate);
  m.impl("empty_strided", &allocate_strided);
  m.impl("_copy_from", &copy_from);
  m.impl("_copy_from_and_resize", &copy_from_and_resize);
  m.impl("resize_", &resize);
  m.impl("set_.source_Storage_storage_offset", &set_storage);
  m.impl("as_strided", &native::as_strided_tensorimpl);
  m.impl("view", &native::view);
  m.impl("unfold", &native::unfold);
  m.impl("_reshape_alias", &native::_reshape_alias);
  m.impl("view_as_real", &native::view_as_real);
  m.impl("view_as_complex", &native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

// `copy_from` resolves lazy conjugates itself. PyTorch would do so first, by another copy.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
