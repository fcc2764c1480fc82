"""PyTorch's SDPA and FlexAttention, on the same memory. They are shown for scale: JAX cannot call them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from bench.timing import Prepared
from bench.training import TrainingStep
from bench.workload import T5_REACH, Inputs, Workload

type Tensors = dict[str, Tensor]
type Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def _sdpa(w: Workload, t: Tensors) -> Attention:
    has_rule = w.documents or w.window or w.padded or w.new_tokens or w.soft_cap or w.mask not in (None, "causal")
    if has_rule or w.bias not in (None, "learned"):
        raise NotImplementedError("is left to FlexAttention beyond causality and a dense bias")
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backends, set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, t.get("bias"), is_causal=w.causal or w.mask == "causal", enable_gqa=w.group > 1
            )

    return attention


def _flex(w: Workload, t: Tensors) -> Attention:
    """The block mask is made beforehand, as it would be once for all layers."""
    rule = w.mask_rule(t)

    def distance(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j - i - (t["lengths"][b] - w.queries if w.new_tokens else 0)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        d = distance(b, i, j)
        seen = rule.visible(b, i, j) if rule else d <= 0 if w.causal else j >= 0
        if w.window:
            seen = seen & (d >= -w.window[0]) & (d <= w.window[1])
        if w.documents:
            seen = seen & (t["segments"][b, i] == t["segments"][b, j])
        return seen & (j < t["lengths"][b]) & (i < t["lengths"][b]) if w.padded else seen

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if w.soft_cap:
            x = w.soft_cap * torch.tanh(x / w.soft_cap)
        match w.bias:
            case "alibi":
                return x - t["slopes"][h] * distance(b, i, j).abs()
            case "t5":
                return x + t["table"][h, distance(b, i, j).clamp(-T5_REACH, T5_REACH) + T5_REACH]
            case "gate":  # The query's term cancels, and a tensor with a gradient may be indexed only once.
                return x - t["gates"][b, h, j]
            case "learned":
                return x + t["bias"][0, h, i, j]
        return x

    rows = w.batch if w.documents or w.padded or w.new_tokens or w.mask in ("prefix", "images") else None
    blocks = torch.compile(flex_attention.create_block_mask)(visible, rows, None, w.queries, w.tokens, t["q"].device)
    compiled = torch.compile(flex_attention.flex_attention)
    return lambda q, k, v: compiled(q, k, v, score, blocks, enable_gqa=True)


def prepare(w: Workload, name: str, x: Inputs) -> Prepared:
    if isinstance(w, TrainingStep):
        raise NotImplementedError("cannot run a Flax model")
    if w.dropout or w.sinks or w.residual:
        raise NotImplementedError("is not given dropout, sinks or the log-sum-exp")
    torch.set_float32_matmul_precision("high")  # TF32, as JAX's default.
    used = jax.block_until_ready({n: x[n] for n in jax.eval_shape(w.inputs)})
    t = {n: torch.from_dlpack(array).requires_grad_(n in w.learned) for n, array in used.items()}
    attention = {"torch-sdpa": _sdpa, "torch-flex": _flex}[name](w, t)

    def step() -> Tensors:
        out = attention(*(t[name].transpose(1, 2) for name in "qkv")).transpose(1, 2)
        gradients = torch.autograd.grad(out, [t[name] for name in w.learned], t["d_out"]) if w.backward else ()
        return {"out": out} | dict(zip(w.learned, gradients, strict=True))

    def finish() -> Tensors:
        tensors = step()
        torch.get_device_module(t["q"].device).synchronize()
        return tensors

    def results() -> dict[str, Array]:
        tensors = {n: a.detach().contiguous() for n, a in finish().items()}
        return {n: jnp.from_dlpack(a) for n, a in tensors.items()}

    finish()  # PyTorch compiles on the first call.
    return Prepared(start=step, finish=finish, results=results)
