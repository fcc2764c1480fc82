"""Rotary positions and sliding layers, as the families that have them write them in `config.json`."""

import dataclasses
from collections.abc import Callable

from ..config import Rotary, Sliding
from .settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"
_OF_ANY_KIND = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_NEEDS = {"default": (), "linear": ("factor",), "llama3": ("factor", "high_freq_factor", "low_freq_factor")}


def rotary(settings: Settings) -> Rotary:
    """Where all layers have the same."""
    rope = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    return _read(settings, rope, settings.get("rope_theta", 10_000.0))


def rotary_of(settings: Settings, layer_type: str, *, theta: float, scaled: bool) -> Rotary:
    """Where each type of layer has its own. Older files give `theta`, and a scaling for the `scaled` types."""
    by_type = settings.section("rope_parameters")
    by_type.allow_only(**{name: None for name in by_type.values if name not in (FULL, SLIDING)})
    scaling = settings.section("rope_scaling").values if scaled else {}
    return _read(settings, Settings({**by_type.section(layer_type).values, **scaling}), theta)


def _read(settings: Settings, rope: Settings, theta: float) -> Rotary:
    settings.allow_only(rope_interleaved=False, partial_rotary_factor=1)
    rope.allow_only(partial_rotary_factor=1)
    if (kind := rope.get(("rope_type", "type"), "default")) not in _NEEDS:
        raise settings.error(f"rope_type={kind!r} is not supported; the choices are {', '.join(_NEEDS)}")
    if missing := [name for name in _NEEDS[kind] if rope.get(name, 0.0) <= 0]:
        raise settings.error(f"rope_type={kind!r} needs a positive {missing[0]}")
    rope.allow_only(**{name: None for name in rope.values if name not in (*_NEEDS[kind], *_OF_ANY_KIND)})
    plain = Rotary(theta=rope.get("rope_theta", float(theta)), factor=rope.get("factor", 1.0))
    if kind != "llama3":
        return plain
    trained = rope.get("original_max_position_embeddings", settings.get("max_position_embeddings", 2048))
    short, long = (trained / rope.required(name, float) for name in ("high_freq_factor", "low_freq_factor"))
    return dataclasses.replace(plain, blended_wavelengths=(short, long))


def causal_reach(settings: Settings) -> int | None:
    """A decoder's `sliding_window` counts the query's own token."""
    if (window := settings.nullable("sliding_window", 4096)) is not None and window < 1:
        raise settings.error(f"sliding_window must be at least 1, got {window}")
    return None if window is None else window - 1


def sliding(
    settings: Settings, layers: int, *, reach: int | None, slides: Callable[[int], bool], own: Rotary | None = None
) -> Sliding | None:
    """`slides` tells a sliding layer by its number, in files that do not list their `layer_types`."""
    types = settings.list_of("layer_types", str) or [SLIDING if slides(i) else FULL for i in range(layers)]
    if len(types) != layers or set(types) - {FULL, SLIDING}:
        raise settings.error(f"layer_types must give {FULL} or {SLIDING} for each of {layers} layers, got {types}")
    if not (chosen := tuple(i for i, kind in enumerate(types) if kind == SLIDING)):
        return None
    if reach is None:
        raise settings.error(f"layer {chosen[0]} is {SLIDING}, but no sliding_window is in use")
    return Sliding(reach=reach, layers=chosen, rotary=own)
