import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn import dot_product_attention


def kept(B=2, H=3, T=256, S=192, seed=0, rate=0.3, **options):
    """The mask `[B, H, T, S]`, read off an identity matrix of values."""
    q, k = jnp.zeros((B, T, H, 8)), jnp.zeros((B, S, H, 8))
    v = jnp.broadcast_to(jnp.eye(S)[:, None], (B, S, H, S))
    out = dot_product_attention(
        q, k, v, dropout_rate=rate, dropout_rng=jax.random.key(seed), implementation="xla", **options
    )
    np.testing.assert_allclose(out[out > 0], 1 / S / (1 - rate) if rate < 1 else 0, rtol=1e-5)
    return np.asarray(out).swapaxes(1, 2) > 0


@pytest.mark.parametrize("rate", [0.01, 0.5, 1.0])
def test_the_rate(rate):
    assert kept(rate=rate).mean() == pytest.approx(1 - rate, abs=0.003)


def test_entries_are_independent():
    x = (kept() - 0.7) / 0.21**0.5
    products = [x * (kept(seed=1) - 0.7) / 0.21**0.5, *(x * np.roll(x, 1, axis) for axis in range(4))]
    # A hash that is a product of a row's and a column's word would show in the corners of rectangles.
    products.append(products[-1] * np.roll(products[-1], 1, 2))
    assert max(abs(p.mean()) for p in products) < 4 / x.size**0.5
    assert x.sum(3).var() == pytest.approx(192, rel=0.15)
    assert x.sum(2).var() == pytest.approx(256, rel=0.15)


def test_the_mask_depends_on_indices_and_not_on_shapes():
    np.testing.assert_array_equal(kept(B=1, H=2, T=9, S=30), kept()[:1, :2, :9, :30])


def test_a_broadcast_mask_is_shared_by_rows_and_heads():
    mask = kept(broadcast_dropout=True)
    assert (mask == mask[0, 0]).all()
    assert mask.mean() == pytest.approx(0.7, abs=0.01)
