"""PyTorch's SDPA and FlexAttention, on the same memory. They are shown for scale: JAX cannot call them."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from bench.contenders import refuse
from bench.measure import Prepared
from bench.workloads import T5_REACH, Inputs, Workload

type Tensors = dict[str, Any]


def _sdpa(w: Workload, t: Tensors) -> Callable[..., Any]:
    if w.bias or w.documents or w.window or w.padded or w.new_tokens or w.soft_cap:
        raise NotImplementedError("is left to FlexAttention beyond plain and causal attention")

    def attention(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=w.causal, enable_gqa=True)

    return attention


def _flex(w: Workload, t: Tensors) -> Callable[..., Any]:
    def distance(b: Any, i: Any, j: Any) -> Any:
        return j - i - (t["lengths"][b] - w.queries if w.new_tokens else 0)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        d = distance(b, i, j)
        seen = d <= 0 if w.causal else j >= 0
        if w.window:
            seen = seen & (d >= -w.window[0]) & (d <= w.window[1])
        if w.documents:
            seen = seen & (t["segments"][b, i] == t["segments"][b, j])
        return seen & (j < t["lengths"][b]) & (i < t["lengths"][b]) if w.padded else seen

    def score(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if w.soft_cap:
            x = w.soft_cap * torch.tanh(x / w.soft_cap)
        if w.bias == "alibi":
            return x - t["slopes"][h] * distance(b, i, j).abs()
        if w.bias == "t5":
            return x + t["table"][h, distance(b, i, j).clamp(-T5_REACH, T5_REACH) + T5_REACH]
        return x + t["bias"][0, h, i, j] if w.bias else x

    rows = w.batch if w.documents or w.padded or w.new_tokens else None
    blocks = torch.compile(flex_attention.create_block_mask)(visible, rows, None, w.queries, w.tokens, t["q"].device)
    compiled = torch.compile(flex_attention.flex_attention)
    return lambda q, k, v: compiled(q, k, v, score, blocks, enable_gqa=True)


def prepare(w: Workload, name: str, x: Inputs) -> Prepared:
    if "q" not in x:
        raise NotImplementedError("cannot run a Flax model")
    refuse(w.options(jax.block_until_ready(x)), "dropout_rate")
    t = {name: torch.from_dlpack(array).requires_grad_(name in w.learned) for name, array in x.items()}
    attention = {"torch-sdpa": _sdpa, "torch-flex": _flex}[name](w, t)

    def run() -> Tensors:
        out = attention(*(t[name].transpose(1, 2) for name in "qkv")).transpose(1, 2)
        gradients = torch.autograd.grad(out, [t[name] for name in w.learned], t["d_out"]) if w.backward else ()
        return {"out": out} | dict(zip(w.learned, gradients, strict=True))

    def wait(results: Tensors) -> Tensors:
        torch.get_device_module(t["q"].device).synchronize()
        return results

    wait(run())  # PyTorch compiles on the first call.
    return Prepared(
        run, wait, lambda results: {n: jax.numpy.from_dlpack(a.detach().contiguous()) for n, a in results.items()}
    )
