"""Which formula each op has. To model another op, add a row."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tracegraph.core.analyses.roofline import attention, convolution, matmul, serving, vector
from tracegraph.core.analyses.roofline.operands import Cost, Inputs, require
from tracegraph.core.semantics.kernels import INDUCTOR_FUSION
from tracegraph.core.semantics.serving import unnumbered_op

Formula = Callable[[Inputs], Cost]


class OpModel(NamedTuple):
    """An op's formula for FLOPs and bytes, and how to apply it."""

    formula: Formula
    matrix: bool = False  # can run on tensor or matrix cores
    wrapper: bool = False  # gives way to the modelled ops of its kind inside it
    reads_values: bool = True  # if not, calls that differ only in a scalar are worked out once
    looks_around: bool = False  # whether it needs `Inputs.around`
    # Whether it is timed by its matrix kernels alone. The others it runs are other work.
    products_only: bool = False

    def cost(self, inputs: Inputs) -> Cost:
        require(isinstance(inputs.dims, list))
        return self.formula(inputs)


def _convolution(*positions: int | None) -> Formula:
    return partial(convolution.forward, at=convolution.Layout._make(positions))


def _attention(causal: int, **more: int) -> Formula:
    return partial(attention.attention, at=attention.Layout(causal)._replace(**more))  # type: ignore[arg-type]


_SDPA = "_scaled_dot_product"
_FLASH = {"heads_first": False, "bottom_right": True}

_MATRIX: dict[str, Formula] = {
    "mm bmm mv dot": matmul.matmul,
    "_int_mm": partial(matmul.matmul, out_size=4),
    "addmm baddbmm addmv _addmm_activation": matmul.addmm,
    "addbmm": partial(matmul.addmm, sums_batch=True),
    "mkldnn_linear": matmul.linear,
    "_scaled_mm": partial(matmul.scaled_mm, scales=(2, 3), bias=4, out_dtype=6),
    "_scaled_mm_v2": partial(matmul.scaled_mm, scales=(2, 5), bias=8, out_dtype=9),
    "_grouped_mm": matmul.grouped_mm,
    # Positions of: bias, stride, padding, dilation, output padding, transposed.
    "convolution _convolution convolution_overrideable": _convolution(2, 3, 4, 5, 7, 6),
    "cudnn_convolution": _convolution(None, 3, 2, 4, None, None),
    "cudnn_convolution_transpose": _convolution(None, 4, 2, 5, 3, None),
    "cudnn_convolution_relu miopen_convolution_relu": _convolution(2, 3, 4, 5, None, None),
    "miopen_convolution miopen_depthwise_convolution mkldnn_convolution": _convolution(
        2, 4, 3, 5, None, None
    ),
    "miopen_convolution_transpose": _convolution(2, 5, 3, 6, 4, None),
    "_conv_depthwise2d conv_depthwise3d": _convolution(3, 4, 5, 6, None, None),
    "convolution_backward": partial(
        convolution.backward, gradient=0, data=1, mask=10, transposed=7
    ),
    "cudnn_convolution_backward": partial(
        convolution.backward, gradient=1, data=0, mask=10, transposed=None
    ),
    f"{_SDPA}_flash_attention": _attention(4, bottom_right=True),
    f"{_SDPA}_flash_attention_backward": _attention(11, backward=True, bottom_right=True),
    f"{_SDPA}_flash_attention_for_cpu": _attention(4, bias=5),
    f"{_SDPA}_flash_attention_for_cpu_backward": _attention(7, bias=8, backward=True),
    f"{_SDPA}_efficient_attention {_SDPA}_cudnn_attention": _attention(6, bias=3),
    f"{_SDPA}_efficient_attention_backward": _attention(11, bias=4, backward=True),
    f"{_SDPA}_cudnn_attention_backward": _attention(14, bias=8, backward=True),
    f"{_SDPA}_fused_attention_overrideable": _attention(5, bias=3),
    f"{_SDPA}_fused_attention_overrideable_backward": _attention(13, bias=4, backward=True),
    "_flash_attention_forward": _attention(8, offsets=3, window=11, pages=15, **_FLASH),
    "_flash_attention_backward": _attention(11, backward=True, offsets=6, window=15, **_FLASH),
    "_efficient_attention_forward": _attention(9, bias=3, offsets=4, window=13, heads_first=False),
    "_efficient_attention_backward": _attention(
        14, bias=4, backward=True, offsets=6, window=18, heads_first=False
    ),
    "_cudnn_attention_forward": _attention(10, bias=3, offsets=4),
    "_cudnn_attention_backward": _attention(14, bias=8, backward=True, offsets=9),
}
# These count only on a backend that runs them without calling one of the ops above.
_MATRIX_WRAPPERS: dict[str, Formula] = {
    "matmul": matmul.matmul,
    "linear": matmul.linear,
    "scaled_dot_product_attention": _attention(5, bias=3),
    "vllm::rocm_unquantized_gemm aiter::gemm_a16w16": matmul.linear,
}

_ELEMENTWISE: dict[str, Formula] = {
    """abs neg sign sgn sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan
    asin acos atan sinh cosh tanh erf erfc erfinv floor ceil round trunc frac sigmoid logit relu
    gelu silu mish elu celu softplus leaky_relu hardtanh hardswish hardsigmoid threshold
    log_sigmoid_forward nan_to_num bitwise_not tril triu""": partial(vector.elementwise, arity=1),
    """add sub rsub mul div pow fmod remainder floor_divide maximum minimum atan2 xlogy clamp_min
    clamp_max bitwise_and bitwise_or bitwise_xor masked_fill _prelu_kernel threshold_backward
    sigmoid_backward tanh_backward gelu_backward silu_backward mish_backward hardtanh_backward
    hardswish_backward hardsigmoid_backward leaky_relu_backward softplus_backward
    native_dropout_backward""": partial(vector.elementwise, arity=2),
    "where clamp": partial(vector.elementwise, arity=3),
    "addcmul addcdiv lerp mse_loss_backward": partial(vector.elementwise, arity=3, flops=3),
    "eq ne lt le gt ge logical_and logical_or logical_xor": partial(
        vector.elementwise, arity=2, out_size=1
    ),
    "isnan logical_not": partial(vector.elementwise, arity=1, out_size=1),
    "native_dropout _fused_dropout": partial(vector.elementwise, arity=1, mask=1),
    "copy_": vector.copy,
    "fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_": vector.fill,
    "flip roll": partial(vector.passes, flops=0, times=2),
    "cumsum cumprod": partial(vector.passes, flops=1, times=2),
    "mse_loss": partial(vector.loss, flops=3),
    "nll_loss_backward nll_loss2d_backward": partial(vector.passes, flops=0, times=1, data=1),
    "cat _cat": partial(vector.listed, flops=0, times=2),
}

_BATCH_NORMS = "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit"
_OTHER: dict[str, Formula] = {
    "_softmax _log_softmax _safe_softmax": vector.softmax,
    "_softmax_backward_data _log_softmax_backward_data": partial(vector.passes, flops=4, times=3),
    _BATCH_NORMS: partial(vector.norm, flops=5, times=2, training=5),
    "_native_batch_norm_legit_no_training": partial(vector.norm, flops=2, times=2),
    "native_layer_norm native_group_norm _batch_norm_with_update": partial(
        vector.norm, flops=5, times=2
    ),
    "_fused_rms_norm": partial(vector.norm, flops=4, times=2),
    """native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    batch_norm_backward native_layer_norm_backward native_group_norm_backward
    _fused_rms_norm_backward""": partial(vector.norm, flops=8, times=3),
    "sum nansum mean prod amax amin max min argmax argmin all any": vector.reduction,
    "var std var_mean std_mean logsumexp": partial(vector.reduction, flops=3),
    "norm linalg_vector_norm": partial(vector.reduction, axes=2, flops=2),
    "_adaptive_avg_pool2d": partial(vector.reduction, axes=None),
    "max_pool2d_with_indices": partial(vector.pool, axes=2, dilation=4, ceil=5, indices=True),
    "max_pool3d_with_indices": partial(vector.pool, axes=3, dilation=4, ceil=5, indices=True),
    "avg_pool2d": partial(vector.pool, axes=2, dilation=None, ceil=4, indices=False),
    "avg_pool3d": partial(vector.pool, axes=3, dilation=None, ceil=4, indices=False),
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward""": vector.pool_backward,
    "embedding": vector.embedding,
    "_embedding_bag _embedding_bag_forward_only": vector.embedding_bag,
    "embedding_dense_backward": vector.embedding_backward,
    "index_select": vector.index_select,
    "gather": vector.gather,
    "scatter index_copy": partial(vector.scatter, flops=0),
    "scatter_add index_add": partial(vector.scatter, flops=1),
}

# On the CPU these loop over ordinary ops, which do record their types.
_LISTS: dict[str, Formula] = {
    """_foreach_add _foreach_sub _foreach_mul _foreach_div _foreach_sqrt _foreach_neg _foreach_pow
    _foreach_reciprocal _foreach_maximum _foreach_minimum""": partial(vector.listed, flops=1),
    "_foreach_addcmul _foreach_addcdiv _foreach_lerp": partial(vector.listed, flops=3),
    "_foreach_norm": partial(vector.listed, flops=2, writes=0),
    "_foreach_copy _foreach_zero": partial(vector.listed, flops=0, writes=0),
    # Reads the parameter, its gradient and two moments, and writes all but the gradient.
    "_fused_adam _fused_adamw": partial(vector.listed, flops=12, times=7),
}


def _moves(*read: int, rewritten: tuple[int, ...] = (), flops: int = 1) -> Formula:
    return partial(serving.each_operand, read=read, rewritten=rewritten, flops=flops)


def _paged(**layout: Any) -> Formula:
    return partial(serving.paged_attention, at=serving.Paged(**layout))


# The kernels of vLLM, SGLang and AMD's AITER.
_CUSTOM: dict[str, Formula] = {
    "_C::rms_norm aiter::rmsnorm aiter::rms_norm sgl_kernel::rmsnorm": partial(
        vector.norm, flops=4, times=2
    ),
    """_C::fused_add_rms_norm sgl_kernel::fused_add_rmsnorm aiter::add_rmsnorm
    aiter::rmsnorm2d_fwd_with_add aiter::rmsnorm2d_fwd_with_add_ck""": partial(
        vector.norm, flops=5, times=4
    ),
    """_C::silu_and_mul _C::gelu_and_mul _C::gelu_tanh_and_mul _C::swigluoai_and_mul aiter::silu_and_mul
    sgl_kernel::silu_and_mul sgl_kernel::gelu_and_mul sgl_kernel::gelu_tanh_and_mul""": partial(
        vector.passes, flops=2, times=3
    ),
    "_C::rotary_embedding sgl_kernel::rotary_embedding": _moves(rewritten=(1, 2), flops=3),
    """_C::static_scaled_fp8_quant _C::dynamic_scaled_fp8_quant
    _C::dynamic_per_token_scaled_fp8_quant _C::scaled_fp4_quant""": _moves(0, 1),
    """sglang::store_cache _C_cache_ops::reshape_and_cache
    _C_cache_ops::reshape_and_cache_flash""": serving.cache_write,
}
_QUANTISED: dict[str, Formula] = {
    "_C::cutlass_scaled_mm": serving.scaled_into,
    "_C::cutlass_scaled_fp4_mm": partial(serving.scaled_into, packing=2),
    "_C::marlin_gemm": serving.marlin,
    """aiter::gemm_a8w8_blockscale_ck aiter::gemm_a8w8_blockscale aiter::gemm_a8w8_ck aiter::gemm_a8w8
    aiter::gemm_a8w8_bpreshuffle_ck aiter::gemm_a8w8_blockscale_bpreshuffle_ck""": serving.quantised,
    "vllm::flashinfer_mm_fp4": partial(serving.quantised, left_packing=2, right_packing=2),
    "aiter::gemm_afp4wfp4": partial(serving.quantised, left_packing=2, right_packing=2, scales=0),
    "aiter::batched_gemm_a16wfp4": partial(serving.quantised, right_packing=2, scales=0),
}
_PAGED: dict[str, Formula] = {
    "vllm::unified_attention_with_output vllm::unified_attention": _paged(
        key_is_cache=False, tells_window=False
    ),
    "aiter::mha_batch_prefill": _paged(window=13),
    "sglang_profiler::attention_paged_attention_ragged": _paged(query=2, key=3, value=4),
    "aiter::pa_decode_gluon": _paged(key=2, value=None, head_axis=1, window=19),
}
_EXPERTS: dict[str, Formula] = {
    """vllm::fused_experts vllm::inplace_fused_experts vllm::outplace_fused_experts vllm::rocm_aiter_fused_moe
    sglang::inplace_fused_experts sglang::outplace_fused_experts""": serving.fused_experts,
    "aiter::fmoe_fp8_blockscale_g1u1": partial(serving.fused_experts, data=1, top_k=8),
    "aiter::ck_moe_stage1": partial(serving.expert_stage, is_up=True),
    "aiter::ck_moe_stage2": partial(serving.expert_stage, is_up=False),
    "_moe_C::moe_wna16_marlin_gemm": serving.marlin_experts,
}
_EXPERT_LAYERS: dict[str, Formula] = {
    "vllm::moe_forward vllm::moe_forward_shared": serving.expert_layer
}

OP_MODELS = {
    name if "::" in name else f"aten::{name}": OpModel(formula, **traits)
    for table, traits in (
        (_MATRIX, {"matrix": True}),
        (_MATRIX_WRAPPERS, {"matrix": True, "wrapper": True}),
        (_ELEMENTWISE, {"reads_values": False}),
        (_OTHER, {}),
        (_LISTS, {"wrapper": True, "reads_values": False}),
        (_CUSTOM, {"reads_values": False}),
        (_QUANTISED, {"matrix": True}),
        (_PAGED, {"matrix": True, "looks_around": True, "products_only": True}),
        (_EXPERTS, {"matrix": True, "products_only": True}),
        (
            _EXPERT_LAYERS,
            {"matrix": True, "wrapper": True, "looks_around": True, "products_only": True},
        ),
    )
    for names, formula in table.items()
    for name in names.split()
}

_FUSED = OpModel(vector.fused, reads_values=False)


def model_for(name: str) -> OpModel | None:
    """An in-place op shares the model of its plain form."""
    get = OP_MODELS.get
    model = get(name) or get(name.removesuffix("_")) or get(unnumbered_op(name))
    return model or (_FUSED if INDUCTOR_FUSION.match(name) else None)
