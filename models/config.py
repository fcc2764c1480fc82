"""Everything that tells one model from another, apart from its weights."""

import dataclasses
import functools
import math
import typing
from collections.abc import Callable, Collection
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_attn

Positions = Literal["rotary", "learned", "alibi", "t5", "learned+t5", "fire"]
Norm = Literal["rms", "rms_from_one", "layer"]  # Gemma stores how far each scale is from one.

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def _check_sizes(settings: object, *names: str) -> None:
    for name in names:
        if (size := getattr(settings, name)) is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"{type(settings).__name__}.{name} must be a positive integer, got {size!r}.")


def _check_choices(settings: object, **choices: Collection[str]) -> None:
    for name, allowed in choices.items():
        if getattr(settings, name) not in allowed:
            raise ValueError(f"Unsupported {name} {getattr(settings, name)!r}; the choices are {', '.join(allowed)}.")


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Frequencies are divided by `factor`: all of them, or as in Llama 3 only those with long waves."""

    theta: float = 10_000.0
    factor: float = 1.0
    blended_wavelengths: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not all(0 < x < math.inf for x in (self.theta, self.factor, *(self.blended_wavelengths or ()))):
            raise ValueError(f"Rotary settings must be positive and finite, got {self}.")


@dataclasses.dataclass(frozen=True)
class Experts:
    """Switch's sparse layers. An expert takes the first `capacity` tokens of a document that choose it."""

    count: int
    capacity: int
    encoder_layers: tuple[int, ...]
    decoder_layers: tuple[int, ...]
    router_bias: bool = False

    def __post_init__(self) -> None:
        _check_sizes(self, "count", "capacity")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sliding:
    """In these layers a token sees itself, the `reach` tokens before it and, in an encoder, as many after it."""

    reach: int
    layers: tuple[int, ...]
    rotary: Rotary | None = None  # In place of the other layers'.

    def __post_init__(self) -> None:
        if not isinstance(self.reach, int) or self.reach < 0:
            raise ValueError(f"Sliding.reach must be an integer and not negative, got {self.reach!r}.")
        object.__setattr__(self, "layers", tuple(self.layers))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head:
    """The form of an encoder's heads. The defaults are BERT's.

    A dense layer, `activation` and a norm come before the logits of masked tokens. With `normed_classifier` they come
    before those of classes too, in place of a dense layer and tanh.
    """

    activation: str = "gelu"
    dense_bias: bool = True
    token_bias: bool = True
    normed_classifier: bool = False
    pooling: str = "cls"

    def __post_init__(self) -> None:
        _check_choices(self, activation=ACTIVATIONS, pooling=("cls", "mean"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """The checkpoint that a model was loaded from, where `save` finds its tokenizer."""

    location: str
    commit: str | None
    settings: str = dataclasses.field(repr=False)  # The text of its config.json.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults describe a Llama. `Config.t5` describes a T5."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    head_size: int
    kv_heads: int | None = None
    decoder_layers: int | None = None

    positions: Positions = "rotary"
    rotary: Rotary = Rotary()
    max_positions: int = 512  # Rows in the table of learned positions, and the longest text to embed.
    padding_token: int | None = None  # RoBERTa numbers its positions from one past this id.
    buckets: int = 32
    max_distance: int = 128

    sliding: Sliding | None = None
    scale_scores: bool = True
    scale_size: float | None = None  # Scores are divided by its root, in place of the head size's.
    scale_by_layer: bool = False
    score_cap: float | None = None
    query_key_norm: bool = False
    attention_dropout: float = 0.0  # Applies only to a call that is given a key.
    attention_bias: bool = False
    attention_out_bias: bool = True  # Whether `attention_bias` covers the output's projection too.

    mlp_bias: bool = False
    activation: str = "silu"
    gated: bool = True
    experts: Experts | None = None
    norm: Norm = "rms"
    norm_epsilon: float = 1e-6
    norm_bias: bool = True  # Of a layer norm.
    post_norm: bool = False
    branch_norm: bool = False  # One more norm on what each attention and MLP adds.
    first_norm: bool = True  # ModernBERT's first attention reads the embeddings' norm.
    embedding_norm: bool = False
    scale_embeddings: bool = False

    token_types: int = 0
    labels: int = 0  # The classes that an encoder tells apart.
    masked_head: bool = False  # Whether an encoder predicts masked tokens.
    pooler: bool = False  # Whether an encoder without classes keeps BERT's pooler, for a classifier to come.
    head: Head = Head()
    tied: bool = True
    scale_output: bool = False
    logit_cap: float | None = None
    start_token: int = 0
    end_tokens: tuple[int, ...] = ()

    dtype: DTypeLike = jnp.float32
    param_dtype: DTypeLike = jnp.float32
    implementation: str | None = None
    attention_fn: Callable[..., Array] = pallas_attn.dot_product_attention

    def __post_init__(self) -> None:
        _check_sizes(self, "vocab_size", "width", "mlp_width", "layers", "heads", "head_size", "kv_heads")
        _check_sizes(self, "decoder_layers", "max_positions", "buckets", "max_distance")
        for name in ("start_token", "padding_token"):
            if (token := getattr(self, name)) is not None and not 0 <= token < self.vocab_size:
                raise ValueError(f"{name} must be from 0 to {self.vocab_size - 1}, got {token}.")
        if not 0 <= self.norm_epsilon < math.inf:
            raise ValueError(f"norm_epsilon must be finite and not negative, got {self.norm_epsilon}.")
        for name in ("scale_size", "score_cap", "logit_cap"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}.")
        if not 0 <= self.attention_dropout < 1:
            raise ValueError(f"attention_dropout must be at least 0 and below 1, got {self.attention_dropout}.")
        _check_choices(self, positions=typing.get_args(Positions), norm=typing.get_args(Norm), activation=ACTIVATIONS)
        if self.labels < 0 or (self.labels and self.masked_head):
            raise ValueError(f"labels must not be negative, and must be 0 with masked_head, got {self.labels}.")
        if self.post_norm and not self.first_norm:
            raise ValueError("post_norm needs first_norm.")
        if self.sliding and self.positions == "fire":
            raise ValueError("Sliding layers cannot take FIRE's dense bias, which is made for the whole cache.")
        if self.sliding and not set(self.sliding.layers) <= set(range(max(self.layers, self.decoder_layers or 0))):
            raise ValueError(f"Sliding.layers must be numbers of this model's layers, got {self.sliding.layers}.")
        if self.heads % self.key_heads:
            raise ValueError(f"kv_heads must divide heads, got {self.kv_heads} and {self.heads}.")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"Rotary positions need an even head_size, got {self.head_size}.")
        for name in ("dtype", "param_dtype"):
            if (dtype := getattr(self, name)) is None or not jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
                raise ValueError(f"{name} must be a float type such as float32 or bfloat16, got {dtype}.")
            # One spelling, so that equal configurations share their compiled code.
            object.__setattr__(self, name, jnp.dtype(dtype))

    @classmethod
    def t5[**P](cls: Callable[P, "Config"], *args: P.args, **settings: P.kwargs) -> "Config":
        """The constructor, with other defaults."""
        t5 = {"positions": "t5", "scale_scores": False, "activation": "relu", "gated": False, "scale_output": True}
        construct: Callable[..., Config] = cls
        return construct(*args, **t5 | settings)

    def reach(self, layer: int) -> int | None:
        """How far this layer's queries see, if it slides."""
        return self.sliding.reach if self.sliding and layer in self.sliding.layers else None

    @property
    def learned_positions(self) -> bool:
        return self.positions in ("learned", "learned+t5")

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    @property
    def residual_dtype(self) -> jnp.dtype:
        """Of the sums that pass from block to block. In a trained T5 they exceed float16's greatest number."""
        return jnp.dtype(jnp.float32 if self.dtype == jnp.float16 else self.dtype)

    @property
    def precision(self) -> jax.lax.Precision | None:
        """A GPU would otherwise multiply float32 with ten bits of mantissa."""
        return jax.lax.Precision.HIGHEST if self.dtype == jnp.float32 else None
