"""The work and the accuracy of a ring of eight CPU devices, in a process of its own."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from pallas_attn import dot_product_attention
from pallas_attn.algorithm.block_sparsity import TileGrid, classify
from pallas_attn.sharding.shard import Shard
from tests.support import compiled, unfused

DEVICES, TOKENS, TILE = 8, 2048, 32


def split(x):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    return jax.device_put(x, jax.NamedSharding(jax.make_mesh((DEVICES,), ("tokens",)), P(None, "tokens")))


def pull_back(q, k, v, d_out, ids=None, **options):
    return jax.vjp(lambda *x: dot_product_attention(*x, segment_ids=ids, **options), q, k, v)[1](d_out)


def count_tiles(documents, options):
    """For each length of document, `[pass, step, device]`: the tiles that are not hidden in the blocks that run."""
    tiles, each_block = np.zeros((2, DEVICES, DEVICES), int), Shard.each_block

    def note(is_backward, step, device, count):
        tiles[int(is_backward), int(step), int(device)] += int(count)

    def counting(shard, step, held, body, carry):
        def count(block, carry):
            problem, cotangents = block.arguments()
            mask = classify(problem, TileGrid(queries=problem.queries, keys=problem.keys, rows=TILE, columns=TILE))
            jax.debug.callback(note, cotangents is not None, step, jax.lax.axis_index("tokens"), mask.nonempty.sum())
            return body(block, carry)

        return each_block(shard, step, held, count, carry)

    counts, step = [], jax.jit(lambda x, ids: pull_back(x, x, x, x, ids, is_causal=True, **options))
    with mock.patch.object(Shard, "each_block", counting):
        for length in documents:
            ids = length and np.arange(TOKENS)[None] // length
            jax.block_until_ready(step(*split((np.ones((1, TOKENS, 1, 8), np.float32), ids))))
            counts.append(tiles.copy())
            tiles[:] = 0
    return counts


def tiles_in_order(visible):
    """`[step, device]` if each device kept its own run of tokens."""
    n = TOKENS // DEVICES // TILE
    by_block = visible.reshape(DEVICES, n, TILE, DEVICES, n, TILE).any((2, 5)).sum((1, 3))
    return np.array([[by_block[i, i - step] for i in range(DEVICES)] for step in range(DEVICES)])


def assert_balanced(tiles):
    """Each step waits for its busiest device."""
    assert tiles.max(1).sum() <= 1.15 * tiles.sum() / DEVICES


def test_one_long_causal_document_is_balanced_at_every_step():
    for tiles in compiled.elsewhere(count_tiles, [None], {})[0]:
        assert tiles.sum() == np.tri(TOKENS // TILE).sum()
        assert_balanced(tiles)


@pytest.mark.slow
def test_packed_rows_lose_nothing_and_a_long_document_among_them_is_balanced():
    lengths, position = [TOKENS, 1500, 1025, 700, 256, 100], np.arange(TOKENS)
    counts = compiled.elsewhere(count_tiles, lengths, {})
    for length, passes in zip(lengths, counts, strict=True):
        in_order = tiles_in_order(np.tri(TOKENS, dtype=bool) & (position[:, None] // length == position // length))
        for tiles in passes:
            assert tiles.sum() == in_order.sum()
            assert tiles.max(1).sum() <= in_order.max(1).sum(), length
    for tiles in counts[0]:
        assert_balanced(tiles)


@pytest.mark.slow
@pytest.mark.parametrize("left", [300, 1024])
def test_windows_lose_nothing(left):
    in_order = tiles_in_order(np.tri(TOKENS, dtype=bool) & ~np.tri(TOKENS, k=-left - 1, dtype=bool))
    for tiles in compiled.elsewhere(count_tiles, [None], {"local_window_size": (left, 0)})[0]:
        assert tiles.sum() == in_order.sum()
        assert tiles.max(1).sum() <= in_order.max(1).sum()


def gradients(cases, is_causal):
    step = jax.jit(lambda x: pull_back(*x, is_causal=is_causal))
    return [jax.device_get(step(split(x))) for x in cases]


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_gradients_on_data_with_a_mean_are_as_accurate_as_unfused(is_causal):
    by_device = np.repeat([1, -1] * 4, 128)  # Each block's part of dQ is then large, and they cancel.
    means = [(0, 0), (2, 2), (8, 8), (8, 0), (8, by_device)]
    cases = [unfused.off_centre(1024, *mean, jnp.bfloat16) for mean in means]
    for got, x in zip(compiled.elsewhere(gradients, cases, is_causal), cases, strict=True):
        unfused.assert_as_accurate(got, x, is_causal)
