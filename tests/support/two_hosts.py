"""One of two processes that share a ring. Each compares its shards with the result on its own device."""

import sys

import jax
from jax.sharding import PartitionSpec as P

from tests.sharding.test_sharding import case, placed, with_gradients
from tests.support.compare import assert_close, attend

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
    x, options = case(["causal", "segments", "bias", "relative"], 2, 1)
    step = with_gradients(lambda x: attend(x, **options))
    got = step(placed(x, jax.make_mesh((2,), ("a",)), P(None, "a"), P(None, "a")))
    for array, want in zip(jax.tree.leaves(got), jax.tree.leaves(step(x)), strict=True):
        (shard,) = array.addressable_shards
        assert_close(shard.data, want[shard.index], 2e-5)
