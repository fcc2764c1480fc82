"""The peers. Each is timed in every form of a call that suits it, and its fastest counts."""

import dataclasses
import functools
from collections.abc import Callable, Collection

from jax import Array

from bench.peers import forms, libraries
from bench.peers.call import Attend, Call
from bench.workload import Attention, Workload

CUDNN, PRIVATE_CUDNN, JAX_NN = "cudnn", "cudnn-private", "jax.nn-xla"
TOKAMAX, TOKAMAX_TRITON = "tokamax", "tokamax-triton"
PUBLIC = (CUDNN, TOKAMAX, TOKAMAX_TRITON, JAX_NN)
IN_JAX = (*PUBLIC, PRIVATE_CUDNN)
IN_TORCH = ("torch-sdpa", "torch-flex")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    rewrite: Callable[[Call, Attend], Array]
    peers: Collection[str]  # Those that can take it, and might gain.
    suits: Callable[[Workload], object]


def _is_plain(w: Workload) -> bool:
    return not (w.bias or w.documents or w.padded or w.new_tokens)


def _reaches_ahead(w: Workload) -> bool:
    return _is_plain(w) and bool(w.mask in ("images", "2d") or (w.window and w.window[1] and not w.causal))


def _has_key_bias(w: Workload) -> bool:
    return w.causal and w.bias in ("alibi", "gate")


def _has_odd_length(w: Workload) -> bool:
    return w.tokens % 8 != 0 and not (w.documents or w.mask or w.window or w.new_tokens)


_TOKAMAX = (TOKAMAX, TOKAMAX_TRITON)
DIRECT = ""  # The call as it stands, with whatever a peer has no argument for as a dense array.
FORMS = {
    DIRECT: Form(rewrite=forms.direct, peers=PUBLIC, suits=lambda w: True),
    "packed layout": Form(rewrite=forms.direct, peers=[PRIVATE_CUDNN], suits=lambda w: w.documents),
    "dropout": Form(rewrite=forms.direct, peers=[PRIVATE_CUDNN], suits=lambda w: w.dropout and not w.documents),
    "score function": Form(
        rewrite=forms.score_function, peers=[PRIVATE_CUDNN], suits=lambda w: w.soft_cap or w.bias == "alibi"
    ),
    "dense window": Form(rewrite=forms.dense_window, peers=_TOKAMAX, suits=lambda w: w.causal and w.window),
    "shifted": Form(rewrite=forms.shifted, peers=[CUDNN], suits=_reaches_ahead),
    "shifted, dense": Form(rewrite=forms.shifted_dense, peers=_TOKAMAX, suits=_reaches_ahead),
    "chunked": Form(rewrite=forms.chunked, peers=PUBLIC, suits=lambda w: _is_plain(w) and (w.window or w.mask == "2d")),
    "two calls": Form(rewrite=forms.two_calls, peers=[CUDNN, *_TOKAMAX], suits=lambda w: w.mask == "prefix"),
    "bias on keys": Form(rewrite=forms.bias_on_keys, peers=[*_TOKAMAX, JAX_NN], suits=_has_key_bias),
    "bias in heads": Form(
        rewrite=forms.bias_in_heads,
        peers=[CUDNN, PRIVATE_CUDNN, *_TOKAMAX],
        suits=lambda w: _has_key_bias(w) and w.group == 1 and not w.soft_cap,
    ),
    "folded": Form(rewrite=forms.folded, peers=PUBLIC, suits=lambda w: w.new_tokens),
    "folded, merged": Form(rewrite=forms.folded_and_merged, peers=[CUDNN], suits=lambda w: (w.new_tokens or 0) > 1),
    "padded": Form(rewrite=forms.padded, peers=[CUDNN, *_TOKAMAX], suits=_has_odd_length),
    "repeated heads": Form(
        rewrite=forms.repeated_heads, peers=[CUDNN, *_TOKAMAX], suits=lambda w: w.key_heads == 1 and w.backward
    ),
}


def forms_for(peer: str, w: Workload) -> list[str]:
    if peer not in IN_JAX:
        return [DIRECT]
    return [name for name, form in FORMS.items() if peer in form.peers and form.suits(w)]


def library(peer: str, w: Workload) -> Attend:
    attends: dict[str, Attend] = {
        CUDNN: functools.partial(libraries.jax_nn, "cudnn"),
        JAX_NN: functools.partial(libraries.jax_nn, "xla"),
        PRIVATE_CUDNN: functools.partial(libraries.private_cudnn, w.segments if w.documents else None),
        TOKAMAX: functools.partial(libraries.tokamax, "mosaic"),
        TOKAMAX_TRITON: functools.partial(libraries.tokamax, "triton"),
    }
    return attends[peer]


def attention(attend: Attend, form: str) -> Attention:
    """A library in one form, behind the signature of `dot_product_attention`."""
    return lambda *tensors, **options: FORMS[form].rewrite(Call.of(*tensors, **options), attend)
