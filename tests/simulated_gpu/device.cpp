// Two CUDA devices whose memory is the host's, for a torch that has none.
// Every op runs its CPU kernel, after the checks that CUDA makes of its operands' devices.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Stream;

constexpr DeviceIndex kDevices = 2;
thread_local DeviceIndex current = 0;
bool refuses_to_wait = false;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(Device d) const override { current = d.index(); }
  void uncheckedSetDevice(Device d) const noexcept override { current = d.index(); }
  Device exchangeDevice(Device d) const override {
    return {c10::kCUDA, std::exchange(current, d.index())};
  }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
};

std::mutex& blocks_mutex = *new std::mutex;
auto& blocks = *new std::map<char*, std::pair<size_t, DeviceIndex>>;

struct Allocator final : c10::Allocator {
  static void release(void* data) {
    std::lock_guard lock(blocks_mutex);
    blocks.erase(static_cast<char*>(data));
    std::free(data);
  }
  c10::DataPtr allocate(size_t size) override {
    auto* data = static_cast<char*>(size ? std::aligned_alloc(512, (size + 511) & ~511) : nullptr);
    std::lock_guard lock(blocks_mutex);
    if (data) blocks[data] = {size, current};
    return {data, data, release, Device(c10::kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} allocator;

at::Tensor with_storage(const at::Tensor& like, c10::Storage storage, DispatchKey key) {
  auto x = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return x;
}

at::Tensor seen_from_host(const at::Tensor& x) {
  c10::DataPtr data(x.storage().mutable_data(), Device(c10::kCPU));
  c10::Storage storage({}, x.storage().nbytes(), std::move(data), c10::GetAllocator(c10::kCPU), true);
  return with_storage(x, std::move(storage), DispatchKey::CPU);
}

at::Tensor copied_to(const at::Tensor& x, Device device) {
  auto before = std::exchange(current, device.has_index() ? device.index() : current);
  c10::Storage storage({}, x.storage().nbytes(), &allocator, true);
  current = before;
  std::memcpy(storage.mutable_data(), x.storage().data(), storage.nbytes());
  return with_storage(x, std::move(storage), DispatchKey::CUDA);
}

template <class F>
IValue map_tensors(const IValue& value, F f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, map_tensors(items.get(i), f));
  return items;
}

void wait_for_device() {
  TORCH_CHECK(!refuses_to_wait, "called a synchronizing CUDA operation");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  std::vector<IValue> given(stack->begin() + first, stack->end());
  const bool copies = name == "aten::copy_";
  const bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  std::optional<Device> device;
  for (size_t i = 0; i < count; ++i) {
    if (given[i].isDevice()) {
      device = given[i].toDevice();
      (*stack)[first + i] = Device(c10::kCPU);
      continue;
    }
    (*stack)[first + i] = map_tensors(given[i], [&](const at::Tensor& x) {
      const bool is_free = x.is_cpu() && (indexes ? i == 1 || (i && !x.dim()) : !x.dim());
      if (x.is_cpu() && ((copies && !given[2].toBool()) || (indexes && x.dim()))) wait_for_device();
      if (!copies && !is_free) {
        TORCH_CHECK(!device || x.device() == *device, name,
                    ": Expected all tensors to be on the same device");
        device = x.device();
      }
      return x.is_cuda() ? seen_from_host(x) : x;
    });
  }
  if (name == "aten::_local_scalar_dense") wait_for_device();
  std::vector<IValue> passed(stack->begin() + first, stack->end());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  for (size_t i = 0; i < count; ++i) {  // an `out` may have been resized
    const auto* alias = schema.arguments()[i].alias_info();
    if (!alias || !alias->isWrite() || !given[i].isTensor()) continue;
    const at::Tensor &x = given[i].toTensor(), &y = passed[i].toTensor();
    if (!x.defined() || copies) continue;
    TORCH_CHECK(x.is_cuda(), name, ": Expected all tensors to be on the same device");
    if (x.storage().data() != y.storage().data()) {
      x.unsafeGetTensorImpl()->set_storage_keep_dtype(copied_to(y, x.device()).storage());
    }
    x.unsafeGetTensorImpl()->set_sizes_and_strides(y.sizes(), y.strides(), y.storage_offset());
  }
  for (size_t r = first; r < stack->size(); ++r) {
    (*stack)[r] = map_tensors((*stack)[r], [&](const at::Tensor& x) {
      for (size_t i = 0; i < count; ++i) {
        if (passed[i].isTensor() && passed[i].toTensor().is_same(x)) return given[i].toTensor();
      }
      return copied_to(x, *device);
    });
  }
}

// The CPU's kernels for views and for resizing never touch an element.
void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor&, const at::Tensor&,
                         const std::optional<at::Tensor>& mask, double, bool, std::optional<double>,
                         bool grouped) {
  const auto& context = at::globalContext();
  const bool half = query.element_size() == 2;
  auto choice = at::SDPBackend::math;
  if (query.dim() != 4 || query.element_size() > 4) {
  } else if (context.userEnabledFlashSDP() && half && !mask) {
    choice = at::SDPBackend::flash_attention;
  } else if (context.userEnabledMemEfficientSDP() && !grouped && (!mask || mask->sym_stride(-1) == 1)) {
    choice = at::SDPBackend::efficient_attention;
  } else if (context.userEnabledCuDNNSDP() && half && !(mask && mask->requires_grad())) {
    choice = at::SDPBackend::cudnn_attention;
  }
  TORCH_CHECK(choice != at::SDPBackend::math || context.userEnabledMathSDP(), "No available kernel");
  return static_cast<int64_t>(choice);
}

c10::Registerer<std::string, std::unique_ptr<at::CUDAHooksInterface>, at::CUDAHooksArgs> hooks(
    "CUDAHooks", c10::REGISTRY_PREFERRED, at::CUDAHooksRegistry(),
    [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
}  // namespace

extern "C" {
void install() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator, 255);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    const bool on_cpu = op && op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (!on_cpu && name.name != "aten::copy_") continue;
    const auto& results = op->schema().returns();
    const auto* alias = results.empty() ? nullptr : results[0].alias_info();
    const bool relabels =
        (alias && !alias->isWrite()) || name.name == "aten::set_" || name.name == "aten::resize_";
    auto kernel = relabels ? c10::KernelFunction::makeFromBoxedFunction<run_as_it_is>()
                           : c10::KernelFunction::makeFromBoxedFunction<run_on_host>();
    new auto(dispatcher.registerImpl(name, DispatchKey::CUDA, kernel, {}, nullptr, "simulated"));
  }
}

int current_device() { return current; }
int exchange_device(int index) { return index < 0 ? -1 : std::exchange(current, index); }
void refuse_to_wait(bool refuses) { refuses_to_wait = refuses; }

// The device that holds this address, or -1 for the host.
int device_at(char* address) {
  std::lock_guard lock(blocks_mutex);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return -1;
  const auto& [start, block] = *std::prev(after);
  return address <= start + block.first ? block.second : -1;
}
}
