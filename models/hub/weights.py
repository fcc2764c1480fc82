"""From a checkpoint's tensors to a model and back. Every weight must be found, and every tensor must be explained."""

import dataclasses
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from ..architectures import Architecture, Encoder
from ..config import Config
from ..families.family import Family, Fused, Names

type Tensors = dict[str, np.ndarray]

_OLD_SPELLINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Place:
    """Where a checkpoint keeps one of our weights, or one expert's part of it."""

    name: str
    shape: tuple[int, ...]  # Of the whole tensor, with its outputs last.
    transposed: bool
    columns: np.ndarray | slice = dataclasses.field(default_factory=lambda: slice(None))  # The outputs that are ours.


def assemble(family: Family, config: Config, tensors: Tensors) -> Architecture:
    tensors = _respelled(family, tensors)
    if family.model is Encoder and not config.labels:
        config = _with_the_heads_in(tensors, family, config)
    config = dataclasses.replace(config, tied=_merge_embeddings(family, config, tensors))
    names, abstract = _names(family, config), family.model.abstract(config)
    places = {path: _places(family, names, path, x.shape) for path, x in jax.tree.leaves_with_path(abstract)}
    wanted = {place.name for of_weight in places.values() for place in of_weight}
    unexplained = [name for name in tensors.keys() - wanted if not re.fullmatch(family.unused, name)]
    if problems := _listed("lacks", wanted - tensors.keys()) + _listed("has unexplained", unexplained):
        raise ValueError(f"The checkpoint does not fit its config.json: it {' and '.join(problems)}.")

    def weight(path: KeyPath, ours: jax.ShapeDtypeStruct) -> jax.Array:
        parts = [_read(tensors[place.name], place, ours.dtype) for place in places[path]]
        return jax.device_put(np.stack(parts).reshape(ours.shape))

    return jax.tree.map_with_path(weight, abstract)


def disassemble(family: Family, model: Architecture) -> Tensors:
    """The tensors that `assemble` makes this model of, without the family's prefix."""
    names, tensors = _names(family, model.config), {}
    for path, weight in jax.tree.leaves_with_path(model):
        places = _places(family, names, path, weight.shape)
        for place, part in zip(places, np.asarray(weight).reshape(len(places), -1), strict=True):
            if place.name not in tensors:
                tensors[place.name] = np.empty(place.shape[::-1] if place.transposed else place.shape, weight.dtype)
            whole = tensors[place.name].T if place.transposed else tensors[place.name]
            whole[..., place.columns] = _checked(part, place.name, weight.dtype).reshape(*place.shape[:-1], -1)
    return tensors | {twin: tensors[name] for name, twin in family.twins.items() if name in tensors}


def _names(family: Family, config: Config) -> Names:
    return {"head": "lm_head", **family.names(config)}


def _places(family: Family, names: Names, path: KeyPath, shape: tuple[int, ...]) -> list[_Place]:
    keys = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
    numbers, pattern = re.findall(r"\d+", keys), re.sub(r"\d+", "{}", keys)
    if isinstance(experts := names.get(pattern), str):
        count, *matrix = shape
        stored = [f"{experts.format(*numbers, expert)}.weight" for expert in range(count)]
        return [_Place(name=name, shape=tuple(matrix), transposed=True) for name in stored]
    layer, _, kind = pattern.rpartition(".")
    source, transposed = names[layer], kind == "kernel" and not family.inputs_first
    theirs = source.name if isinstance(source, Fused) else source
    name = f"{theirs.format(*numbers)}.{'bias' if kind == 'bias' else 'weight'}"
    if isinstance(source, Fused):
        return [_Place(name=name, shape=(*shape[:-1], source.width), transposed=transposed, columns=source.columns)]
    return [_Place(name=name, shape=shape, transposed=transposed)]


def _read(x: np.ndarray, place: _Place, dtype: np.dtype) -> np.ndarray:
    stored = place.shape[::-1] if place.transposed else place.shape
    if x.shape != stored or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"The weight {place.name} is {x.dtype} {x.shape}, but config.json implies floats {stored}.")
    return _checked((x.T if place.transposed else x)[..., place.columns], place.name, dtype)


def _checked(x: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    """In `dtype`, where it must be finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if not (finite := np.isfinite(rounded := x.astype(dtype, copy=False))).all():
            raise ValueError(f"The weight {name} holds {abs(float(x[~finite][0]))}, which is not finite in {dtype}.")
    return rounded


def _listed(verb: str, names: Collection[str], shown: int = 6) -> list[str]:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return [f"{verb} weights {', '.join(sorted(names)[:shown])}{more}"] if names else []


def _respelled(family: Family, tensors: Tensors) -> Tensors:
    result = {}
    for given, tensor in tensors.items():
        name = given.removeprefix(family.prefix)
        for old, new in _OLD_SPELLINGS.items():
            name = name.replace(old, new)
        if name in result:
            raise ValueError(f"The checkpoint has the weight {name} twice, under two spellings.")
        result[name] = tensor
    for name, twin in family.twins.items():
        if twin in result:
            result.setdefault(name, result.pop(twin))
    return result


def _with_the_heads_in(tensors: Tensors, family: Family, config: Config) -> Config:
    """Many checkpoints name an architecture whose head they have left out, so the tensors decide."""
    names = family.names(config)
    pooler, masked_head = (f"{names.get(layer)}.weight" in tensors for layer in ("heads.pooler", "heads.dense"))
    return dataclasses.replace(config, pooler=pooler, masked_head=masked_head)


def _merge_embeddings(family: Family, config: Config, tensors: Tensors) -> bool:
    """Leaves one copy of tied embeddings, and says whether the head is among them.

    A file may hold any of the copies. As in transformers, a head with values of its own is not tied.
    """
    names = _names(family, config)
    name, head = f"{names['embeddings.tokens']}.weight", f"{names.get('heads.output', names['head'])}.weight"
    for copy in (*family.aliases, *[head] * config.tied):
        if copy in tensors and np.array_equal(tensors.setdefault(name, tensors[copy]), tensors[copy]):
            del tensors[copy]
    return config.tied and head not in tensors
