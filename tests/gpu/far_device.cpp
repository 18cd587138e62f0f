// A torch device whose memory the host can't read. Its addresses have a bit set that no real address has, so a
// stray read is a segfault. Only copies, and the accesses of the translated kernels, take that bit off.

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using at::IntArrayRef;
using at::Tensor;
using std::optional;

namespace {
constexpr uintptr_t FAR = 1ull << 59;
const at::Device DEVICE(at::kPrivateUse1, 0);
const at::DispatchKeySet KEYS(at::DispatchKey::PrivateUse1);
std::mutex mutex;
auto &ends = *new std::map<uintptr_t, uintptr_t>;  // Of the live allocations. It outlasts Python's last tensor.

void *near(const void *address) { return (void *)((uintptr_t)address & ~FAR); }

void release(void *memory) {
    std::lock_guard lock(mutex);
    ends.erase((uintptr_t)memory | FAR);
    std::free(memory);
}

struct FarAllocator : at::Allocator {
    at::DataPtr allocate(size_t size) override {
        if (!size) return {nullptr, DEVICE};
        void *memory = std::memset(std::aligned_alloc(512, (size + 511) & ~511ul), 0x5a, size);
        const uintptr_t start = (uintptr_t)memory | FAR;
        std::lock_guard lock(mutex);
        ends[start] = start + size;
        return {(void *)start, memory, release, DEVICE};
    }
    void copy_data(void *to, const void *from, size_t size) const override { std::memcpy(near(to), near(from), size); }
} allocator;

Tensor on_host(const Tensor &tensor) {
    if (tensor.is_cpu()) return tensor;
    Tensor alias = at::from_blob(near(tensor.data_ptr()), tensor.sizes(), tensor.strides(), tensor.dtype());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(sizes, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool>) {
    return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, c10::dtype_or_default(dtype));
}

Tensor copy(const Tensor &from, const Tensor &to, bool) {
    if (to.numel()) on_host(to).copy_(on_host(from));
    return to;
}

const Tensor &resize(const Tensor &tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
    if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (tensor.is_contiguous() && needed > tensor.storage().nbytes()) {
        tensor.storage().set_data_ptr_noswap(allocator.allocate(needed));
        tensor.storage().set_nbytes(needed);
    }
    return tensor;
}

Tensor &set_storage(Tensor &tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
    auto *impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(storage);
    strides.size() == sizes.size() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
    return tensor;
}

// Every other operation runs on copies on the CPU. As on a GPU, only scalars and indices may come from the host.
void by_copies(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    const std::string &name = op.schema().name();
    for (const auto &argument : torch::jit::last(*stack, op.schema().arguments().size())) {
        auto tensors = argument.isTensorList() ? argument.toTensorVector() : std::vector<Tensor>();
        if (argument.isTensor()) tensors.push_back(argument.toTensor());
        for (const Tensor &each : tensors)
            TORCH_CHECK(!each.defined() || !each.is_cpu() || !each.dim() || name.find("index") != name.npos, name,
                        " got tensors of two devices");
    }
    at::native::cpu_fallback(op, stack);
}
}  // namespace

REGISTER_ALLOCATOR(at::kPrivateUse1, &allocator);

// What FSDP does with `untyped_storage().resize_(0)`, which needs hooks that this device lacks.
TORCH_LIBRARY(far, m) {
    m.def("free", [](const Tensor &tensor) {
        tensor.storage().set_data_ptr_noswap(allocator.allocate(0));
        tensor.storage().set_nbytes(0);
    });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<by_copies>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
    namespace native = at::native;
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("resize_", resize);
    m.impl("_copy_from", copy);
    m.impl("_copy_from_and_resize",
           [](const Tensor &from, const Tensor &to) { return copy(from, resize(to, from.sizes(), {}), false); });
    m.impl("_local_scalar_dense", [](const Tensor &tensor) { return on_host(tensor).item(); });
    m.impl("set_.source_Storage_storage_offset", set_storage);
    m.impl("set_.source_Storage", [](Tensor &to, at::Storage from) -> Tensor & { return native::set_(to, from); });
    m.impl("set_.source_Tensor", native::set_tensor_);
    m.impl("as_strided", native::as_strided_tensorimpl);
    m.impl("view", native::view);
    m.impl("_reshape_alias", native::_reshape_alias);
    m.impl("unfold", native::unfold);
    m.impl("view_as_real", native::view_as_real);
    m.impl("view_as_complex", native::view_as_complex);
}

extern "C" {
int bad_accesses;

// Where a kernel's access goes. It must be aligned, and lie within the 4-byte words of a live allocation.
void *checked(uintptr_t address, uintptr_t size) {
    static uint64_t nowhere[2];
    std::lock_guard lock(mutex);
    auto after = ends.upper_bound(address);
    if (address % size == 0 && after != ends.begin() && address + size <= ((--after)->second + 3 & ~3ul))
        return near((void *)address);
    bad_accesses++;
    return nowhere;
}
}
