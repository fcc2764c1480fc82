"""The calls that are timed. Shapes come from real models."""

from dataclasses import replace

from bench.caches import CachedDecoding
from bench.workload import Workload


def _with_forward(workload: Workload) -> list[Workload]:
    return [workload, replace(workload, name=f"{workload.name}-forward", backward=False, target=None)]


def _with_float32(workload: Workload, target: float) -> list[Workload]:
    return [workload, replace(workload, name=f"{workload.name}-float32", dtype="float32", target=target)]


_DECODING = Workload("", batch=32, tokens=16384, heads=32, size=128, key_heads=8, causal=True, backward=False)
_LLAMA_8B = Workload("", batch=2, tokens=8192, heads=32, size=128, key_heads=8, causal=True)
_BLOOM = Workload("", batch=2, tokens=8192, heads=16, size=128, causal=True)
_BERT = Workload("", batch=128, tokens=512, heads=12, size=64, padded=True, target=1.2)

PLAIN = [
    Workload("dense-64", batch=2, tokens=8192, heads=32, size=64, target=1.1),
    *_with_forward(Workload("dense-128", batch=1, tokens=16384, heads=16, size=128, target=1.1)),
    Workload("dense-256", batch=2, tokens=8192, heads=8, size=256, target=1.1),
    replace(_LLAMA_8B, name="causal-64", batch=4, tokens=4096, size=64, target=1.1),  # Llama 3.2 1B
    *_with_forward(replace(_LLAMA_8B, name="causal-128", target=1.1)),
    replace(_LLAMA_8B, name="causal-256", heads=16, size=256, target=1.1),  # Gemma 2 9B
    replace(_LLAMA_8B, name="causal-128k", batch=1, tokens=131072, heads=4, key_heads=1, target=1.1),
    replace(_LLAMA_8B, name="multi-query", batch=1, heads=48, key_heads=1, target=1.1),  # StarCoder
    replace(_LLAMA_8B, name="reproducible", reproducible=True),
    *_with_float32(Workload("dense-4k", batch=2, tokens=4096, heads=16, size=64), target=4),
]

PACKED = [
    *_with_forward(replace(_LLAMA_8B, name="packed", batch=4, documents=600, target=3)),
    Workload("packed-bias", batch=8, tokens=4096, heads=12, size=64, documents=300, bias="learned", target=3),
]

BIASED = [
    *_with_forward(Workload("bias-t5", batch=64, tokens=512, heads=12, size=64, bias="learned", target=2)),  # T5 base
    Workload("bias-pair", batch=768, tokens=768, heads=4, size=32, bias="learned", target=2),  # AlphaFold's triangles
    replace(_BLOOM, name="alibi", bias="alibi", target=2.5),
    replace(_BLOOM, name="alibi-baseline"),
    Workload("relative", batch=2, tokens=8192, heads=16, size=64, bias="t5", target=2.5),  # T5 large
    Workload("relative-baseline", batch=2, tokens=8192, heads=16, size=64),
]

WINDOWED = [
    replace(_LLAMA_8B, name="window", batch=1, tokens=16384, window=(4095, 0)),  # Mistral 7B
    replace(  # Gemma 2
        _LLAMA_8B, name="window-cap", batch=1, tokens=16384, key_heads=16, window=(4095, 0), soft_cap=50.0, target=2
    ),
    Workload("window-two-sided", batch=4, tokens=8192, heads=12, size=64, window=(256, 256), target=2),  # Longformer
    replace(_LLAMA_8B, name="sinks-residual", heads=64, size=64, window=(127, 0), sinks=True, residual=True),  # gpt-oss
]

SHORT = [
    replace(_BERT, name="bert-128", batch=512, tokens=128),
    replace(_BERT, name="bert-512"),
    replace(_BERT, name="bert-dropout", dropout=0.1),
    Workload("vit-197", batch=256, tokens=197, heads=12, size=64),  # ViT-B/16
    *_with_float32(Workload("vit-257", batch=128, tokens=257, heads=16, size=64), target=2),  # ViT-L/14
    Workload("dit", batch=32, tokens=1024, heads=16, size=72),  # DiT-XL/2 at 512 pixels
    Workload("swin", batch=4096, tokens=49, heads=4, size=32, bias="learned"),  # Swin-B's first stage, 64 images
]

DECODING = [
    replace(_DECODING, name="decode-1", new_tokens=1),
    replace(_DECODING, name="decode-4", new_tokens=4, target=2),
    replace(_DECODING, name="decode-8", new_tokens=8, target=2),
    replace(_DECODING, name="decode-long", batch=2, tokens=131072, new_tokens=1),
]

FUNCTIONS = [
    replace(_BLOOM, name="function-causal", causal=False, mask="causal"),  # To compare with `alibi-baseline`.
    replace(_BLOOM, name="function-prefix", causal=False, mask="prefix", target=2),
    replace(_BLOOM, name="function-images", causal=False, mask="images", target=2),
    replace(_BLOOM, name="function-2d", causal=False, mask="2d", target=2),
    replace(_BLOOM, name="function-gate", bias="gate"),
]

_CACHED = CachedDecoding("", batch=32, tokens=16384, heads=32, size=128, key_heads=8, causal=True, backward=False)

CACHES = [  # To compare with `decode-1` and `decode-8`.
    replace(_CACHED, name="paged-1", new_tokens=1, page=16),
    replace(_CACHED, name="paged-8", new_tokens=8, page=128),
    replace(_CACHED, name="int8-1", new_tokens=1, cache_dtype="int8", target=1.8),
    replace(_CACHED, name="int8-8", new_tokens=8, cache_dtype="int8", target=1.8),
    replace(_CACHED, name="float8-1", new_tokens=1, cache_dtype="float8_e4m3fn", target=1.8),
    replace(_CACHED, name="paged-int8-4", new_tokens=4, page=64, cache_dtype="int8", target=1.8),
]

GPU = [*PLAIN, *PACKED, *BIASED, *WINDOWED, *SHORT, *FUNCTIONS, *DECODING, *CACHES]

_ON_CPU = Workload("", batch=1, tokens=4096, heads=4, size=64, dtype="float32", target=1)

CPU = [
    replace(_ON_CPU, name="short", batch=32, tokens=128, heads=8),
    *(  # Lengths that no tile suits.
        replace(_ON_CPU, name=f"dense-{tokens}", batch=max(3200 // tokens, 1), tokens=tokens, heads=8)
        for tokens in (50, 97, 131, 197, 333, 577, 1100)
    ),
    *(replace(_ON_CPU, name=f"dense-{tokens}", tokens=tokens) for tokens in (1999, 3001)),
    replace(_ON_CPU, name="dense"),
    replace(_ON_CPU, name="causal", key_heads=2, causal=True, target=2),
    replace(_ON_CPU, name="packed", key_heads=2, causal=True, documents=600, target=2),
    replace(_ON_CPU, name="bias", batch=4, tokens=1024, bias="learned", target=None),
]
