"""Each option alone, in pairs and all at once: outputs and every gradient."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pallas_attn import Tiles, Tuning
from tests.support.compare import check, qkv
from tests.support.options import OPTIONS, options_for


def check_options(implementation, names, tuning=None, **shape):
    q, k, v = qkv(**shape)
    return check(implementation, q, k, v, tuning=tuning, **options_for(names, q, k))


@pytest.mark.parametrize("name", OPTIONS)
def test_alone(implementation, name):
    check_options(implementation, [name], Tuning(backward=Tiles(fused=True)), T=136, S=264)


def pairs_in_threes():
    """Every pair of options, three pairs to a case."""
    left, groups = set(itertools.combinations(OPTIONS, 2)), []
    for group in itertools.combinations(OPTIONS, 3):
        if left.issuperset(itertools.combinations(group, 2)):
            left.difference_update(itertools.combinations(group, 2))
            groups.append(group)
    return groups + sorted(left)


@pytest.mark.slow
@pytest.mark.parametrize("names", pairs_in_threes(), ids="+".join)
def test_in_pairs(native, names):
    check_options(native, names, B=2, T=260, S=520, H=2, K=1, D=64)


@pytest.mark.parametrize("left_out", [pytest.param("reproducible", marks=pytest.mark.quick), "scale"])
def test_all_at_once(every, left_out):
    check_options(every, [name for name in OPTIONS if name != left_out], B=2, T=75, S=141, H=2, K=1)


@pytest.mark.parametrize("names", [("causal", "lengths", "alibi"), tuple(OPTIONS)], ids=["usual", "all"])
def test_decoding_folds_heads_and_splits_keys(every, names):
    check_options(every, names, Tuning(forward=Tiles(splits=2)), T=3, S=300, H=2, K=1)


@pytest.mark.slow
@settings(max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    names=st.sets(st.sampled_from(sorted(OPTIONS)), max_size=6).map(sorted),
    B=st.integers(1, 3),
    T=st.sampled_from([2, 5, 64, 100, 129, 400]),
    S=st.sampled_from([7, 64, 128, 257, 700]),
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2), (6, 1)]),
    sizes=st.sampled_from([(16, 16), (24, 48), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)]),
)
def test_random_shapes_and_options(native, names, B, T, S, heads, sizes):
    check_options(native, names, B=B, T=T, S=S, H=heads[0], K=heads[1], D=sizes[0], Dv=sizes[1])
