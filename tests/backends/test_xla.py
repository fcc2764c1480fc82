"""How `xla` cuts a call into steps on each kind of device, and what its matmuls are given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench import compiler
from pallas_attn import Paged, Quantized, Tiles, Tuning, dot_product_attention
from pallas_attn.api import problem_of
from pallas_attn.backends import xla
from pallas_attn.backends.xla import tiling
from pallas_attn.backends.xla.tile_math import TileMath
from pallas_attn.core.target import Target
from tests.support import compiled, unfused
from tests.support.caches import KINDS, cache, decode, decode_dense
from tests.support.compare import assert_close, check, normal, qkv
from tests.support.options import OPTIONS, options_for

slow = pytest.mark.slow


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """A CPU can run the steps that a GPU would get."""
    target = Target("cpu", "cpu") if request.param == "cpu" else Target("cuda", "A100", (8, 0))
    monkeypatch.setattr(Target, "of", lambda platform=None: target)


def tiles(rows, columns):
    return Tuning(forward=Tiles(rows=rows, columns=columns), backward=Tiles(rows=rows, columns=columns))


@slow
@pytest.mark.parametrize("without", ["relative", "offset"])
@pytest.mark.parametrize("heads_in_a_step", [9, 9 * 17])
def test_every_option_where_steps_overlap_on_every_axis(device, monkeypatch, heads_in_a_step, without):
    elements = heads_in_a_step * (14 * 10 + 24 * 16)
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(tiling, name, getattr(tiling, name)._replace(elements=elements, enough=elements))
    q, k, v = qkv(B=17, T=19, S=37, H=34, K=17, D=8, dtype="float32")
    options = options_for([name for name in OPTIONS if name != without], q, k)
    check("xla", q, k, v, tuning=tiles(8, 10), precision="highest", **options)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_rows_with_their_own_offsets_and_a_relative_bias(device):
    q, k, v = qkv(B=3, T=3, S=37, H=2, K=1, D=8, dtype="float32")
    rules = {"query_offset": np.array([30, 0, 17]), "local_window_size": (9, 0), "table": normal(3, 2, 11)}
    check("xla", q, k, v, tuning=tiles(2, 5), precision="highest", **rules)


@pytest.mark.parametrize("kind", [kind if kind == "paged int8" else pytest.param(kind, marks=slow) for kind in KINDS])
def test_caches_tile_by_tile(device, kind):
    x = normal(0, 2, 3, 4, 16, dtype="float32"), cache(kind, 1), cache(kind, 2)
    options = {"local_window_size": (20, 0), "precision": "highest"}
    got = jax.jit(lambda x: decode(*x, implementation="xla", tuning=tiles(2, 7), **options))(x)
    assert_close(got, jax.jit(lambda x: decode_dense(*x, **options))(x), 2e-5)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_decoding_takes_all_rows_at_once_and_only_the_tiles_that_they_see(device, monkeypatch):
    steps, tile = [], TileMath.tile

    def counted(self, place, query):
        jax.debug.callback(lambda: steps.append(query.shape[0]))
        return tile(self, place, query)

    monkeypatch.setattr(TileMath, "tile", counted)
    (q, k, v), lengths = qkv(B=16, T=1, S=1024, D=8), np.arange(1, 17) * 64
    rules = {"query_offset": lengths - 1, "key_value_seq_lengths": lengths, "local_window_size": (99, 0)}
    problem = problem_of(q, k, v, tuning=tiles(1, 64), **rules)
    jax.block_until_ready(jax.jit(lambda problem: xla.forward(problem, Target.of()))(problem))
    assert steps == [16, 16]


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_a_row_that_waits_for_others_reads_nothing(device):
    q, k, v = qkv(B=2, T=1, S=64, D=8, dtype="float32")
    options = {"query_offset": np.array([63, 40]), "local_window_size": (15, 0), "precision": "highest"}
    want = dot_product_attention(q, k, v, implementation="reference", **options)
    v[:, :16] = np.nan
    assert_close(dot_product_attention(q, k, v, implementation="xla", tuning=tiles(1, 16), **options), want, 2e-5)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2)], ids=str)
def test_the_smallest_pools_without_a_batch(shape):
    q, pool, table = normal(0, 2, 2, 8, dtype="float32"), normal(1, *shape, 1, 8, dtype="float32"), np.array([2, 0, 1])
    paged = Paged(pool, table % len(pool))
    k, options = pool[paged.table].reshape(-1, 1, 8), {"return_residual": True, "precision": "highest"}
    got = dot_product_attention(q, paged, paged, implementation="xla", **options)
    for a, b in zip(got, dot_product_attention(q, k, k, implementation="reference", **options), strict=True):
        assert_close(a, b, 2e-5)


def to_tf32(x):
    return np.float64((np.float32(x).view(np.uint32) + 2**12 & 2**32 - 2**13).view(np.float32))


def pull_back(q, k, v, d_out, **options):
    return jax.vjp(lambda *x: dot_product_attention(*x, implementation="xla", **options), q, k, v)[1](d_out)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_float32_with_a_mean_where_matmuls_round_to_tf32(device, monkeypatch):
    einsum, rounded = TileMath._einsum, lambda x: jax.lax.reduce_precision(x, 8, 10)
    monkeypatch.setattr(TileMath, "_einsum", lambda self, formula, a, b: einsum(self, formula, rounded(a), rounded(b)))
    x = unfused.off_centre(300, 8, 8, "float32")
    unfused.assert_as_accurate(jax.jit(pull_back)(*x), x, operand=to_tf32)


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(100, "bfloat16"), pytest.param(100, "float16", marks=slow), pytest.param(600, "bfloat16", marks=slow)],
)
def test_inputs_with_a_mean_that_were_just_cast_from_float32(tokens, dtype):
    x = unfused.off_centre(tokens, 8, 8, "float32")
    step = jax.jit(lambda x: pull_back(*(a.astype(dtype) for a in x)))
    got = step.lower(x).compile({"xla_allow_excess_precision": True, "xla_backend_optimization_level": 2})(x)
    unfused.assert_as_accurate(got, [a.astype(jnp.dtype(dtype)) for a in x])


def like(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def decode_step(q, k, v, lengths):
    rules = {"query_offset": lengths - 1, "key_value_seq_lengths": lengths, "is_causal": True}
    return dot_product_attention(q, k, v, implementation="xla", **rules)


CACHES = {  # Of 32 rows of 8,192 tokens, or 512 MiB in 16 bits.
    "plain": like(32, 8192, 8, 128),
    "shared": like(1, 2**18, 8, 128),
    "paged": Paged(like(16384, 16, 8, 128), like(32, 512, dtype="int32")),
    "int8": Quantized(like(32, 8192, 8, 128, dtype="int8"), like(32, 8192, 8, 1, dtype="float32")),
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_is_not_copied_on_a_cpu(kind):
    step = jax.jit(decode_step).trace(like(32, 1, 32, 128), CACHES[kind], CACHES[kind], like(32, dtype="int32"))
    with jax.default_device(jax.devices("cpu")[0]):
        assert step.lower().compile().memory_analysis().temp_size_in_bytes < 2**24


def scratch_on_an_h100():
    scratch = {}
    for kind, k in CACHES.items():
        program = compiler.compile_for("H100", decode_step, like(32, 1, 32, 128), k, k, like(32, dtype="int32"))
        scratch[kind] = program.scratch_bytes
    x = like(4, 1024, 512, 16, dtype="float32")  # 8 GiB of scores.
    return scratch, compiler.compile_for("H100", pull_back, x, x, x, x).scratch_bytes


@slow
@compiled.needs_cuda
def test_scratch_is_bounded_on_a_gpu():
    decoding, training = compiled.elsewhere(scratch_on_an_h100)
    assert max(decoding.values()) < 2**27, decoding
    assert training < 2**30
