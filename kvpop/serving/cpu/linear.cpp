// Linear layers with packed weights, as in vLLM's own build for x86, through the oneDNN that comes with torch.
// Without them a batch of 15 tokens takes twice as long, which would misstate what any large batch gains.

namespace {

struct Weights {
  at::Tensor plain, packed;
};

at::Tensor call(const char* name, c10::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments[0].toTensor();
}

int64_t create(const at::Tensor& transposed, int64_t) {
  auto plain = transposed.detach().t().contiguous();
  return reinterpret_cast<int64_t>(new Weights{plain, call("mkldnn::_reorder_linear_weight", {plain, 128})});
}

void multiply(at::Tensor& out, const at::Tensor& inputs, const std::optional<at::Tensor>& bias,
              const at::Tensor& handler) {
  auto& weights = *reinterpret_cast<Weights*>(handler.item<int64_t>());
  c10::List<std::optional<at::Scalar>> none;
  // For one token a plain product is the faster, and a dense server short of memory must not be held back.
  auto product = inputs.size(0) == 1
                     ? at::linear(inputs, weights.plain, bias)
                     : call("mkldnn::_linear_pointwise", {inputs, weights.packed, bias, "none", none, ""});
  out.copy_(product.view_as(out));
}

void release(int64_t handler) { delete reinterpret_cast<Weights*>(handler); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(_C, ops) {
  ops.def("create_onednn_mm_handler(Tensor b, int primitive_cache_size) -> int", &create);
  ops.def("release_dnnl_matmul_handler(int handler) -> ()", &release);
  ops.def("onednn_mm(Tensor! c, Tensor a, Tensor? bias, Tensor handler_tensor) -> ()");
  ops.impl("onednn_mm", torch::kCPU, &multiply);
}
