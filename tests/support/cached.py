"""Calls that differ only in a static option, on an Auto mesh with the persistent cache in the given folder."""

import sys

import jax
import numpy as np

from pallas_attn import dot_product_attention
from tests.support.compare import assert_close, qkv

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)

mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
x = jax.device_put(qkv(B=2, T=16, dtype="float32"), jax.NamedSharding(mesh, jax.P("rows")))
for options in ({"is_causal": True}, {}, {"scale": 0.5}):
    want = jax.jit(lambda x, options=options: jax.nn.dot_product_attention(*x, **options))(x)
    assert_close(dot_product_attention(*x, **options), np.asarray(want), 1e-5, str(options))
