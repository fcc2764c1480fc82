import jax
import numpy as np
import pytest

from pallas_attn import ALiBi, RelativeBias, dot_product_attention
from tests.support.compare import assert_close, normal, qkv


def test_standard_slopes():
    np.testing.assert_allclose(ALiBi.standard(8).slopes, 0.5 ** np.arange(1, 9))
    np.testing.assert_allclose(ALiBi.standard(6).slopes, 0.5 ** np.array([2, 4, 6, 8, 1, 3]))
    np.testing.assert_allclose(ALiBi.standard(1).slopes, [2**-8])


@pytest.mark.parametrize(
    ("bidirectional", "buckets"),
    [
        (True, {0: 0, -7: 7, -8: 8, -11: 8, -12: 9, -16: 10, -90: 14, -91: 15, -128: 15, 1: 17, 16: 26, 128: 31}),
        (False, {128: 0, 1: 0, 0: 0, -15: 15, -16: 16, -18: 16, -19: 17, -112: 30, -113: 31, -128: 31}),
    ],
)
def test_t5_buckets(bidirectional, buckets):
    table = RelativeBias.t5(np.arange(32.0)[:, None], bidirectional=bidirectional).table[0]
    assert {distance: int(table[128 + distance]) for distance in buckets} == buckets


def test_a_t5_embedding_has_the_gradient_of_its_dense_bias():
    q, k, v = qkv(T=40, H=2, dtype="float32")
    make = lambda embedding: RelativeBias.t5(embedding, bidirectional=True, max_distance=12)
    entry = np.clip(np.arange(40) - np.arange(40)[:, None], -12, 12) + 12
    loss = lambda bias: (dot_product_attention(q, k, v, bias, implementation="xla") * q).sum()
    embedding = normal(3, 8, 2, dtype="float32")
    want = jax.grad(lambda e: loss(make(e).table[:, entry]))(embedding)
    assert_close(jax.grad(lambda e: loss(make(e)))(embedding), want, 1e-5)


def test_biases_of_one_kind_add_up():
    x = qkv(T=20, dtype="float32")
    near, far, dense = (normal(i, *shape, dtype="float32") for i, shape in enumerate([(1, 3), (1, 7), (20, 20)]))
    parts = RelativeBias(near), ALiBi([0.1]), dense, RelativeBias(far), ALiBi([0.2]), dense
    d = np.arange(20) - np.arange(20)[:, None]
    total = near[0, d.clip(-1, 1) + 1] + far[0, d.clip(-3, 3) + 3] - 0.3 * abs(d) + 2 * dense
    got = dot_product_attention(*x, parts, implementation="xla")
    assert_close(got, jax.nn.dot_product_attention(*x, total.astype(np.float32)[None, None]), 1e-5)
