"""Turns a checkpoint into a model. Every weight must be found, and every tensor must be explained."""

import dataclasses
import re
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from ..architectures import Architecture
from ..config import Config
from ..families.family import Family, Fused

_HEAD = "lm_head"
_OLD_SPELLINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def assemble(family: Family, config: Config, tensors: dict[str, np.ndarray]) -> Architecture:
    tensors = _respelled(tensors, family.prefix)
    config = dataclasses.replace(config, tied=_merge_embeddings(family, config, tensors))
    reader = _Reader(family, config, tensors)
    model = jax.tree.map_with_path(reader.weight, family.model.abstract(config))
    unexplained = [name for name in tensors.keys() - reader.wanted if not re.fullmatch(family.unused, name)]
    problems = _listed("lacks", reader.wanted - tensors.keys()) + _listed("has unexplained", unexplained)
    if problems:
        raise ValueError(f"The checkpoint does not fit its config.json: it {' and '.join(problems)}.")
    return model


def _listed(verb: str, names: Collection[str], shown: int = 6) -> list[str]:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return [f"{verb} weights {', '.join(sorted(names)[:shown])}{more}"] if names else []


def _respelled(tensors: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    result = {}
    for given, tensor in tensors.items():
        name = given.removeprefix(prefix)
        for old, new in _OLD_SPELLINGS.items():
            name = name.replace(old, new)
        if name in result:
            raise ValueError(f"The checkpoint has the weight {name} twice, under two spellings.")
        result[name] = tensor
    return result


def _merge_embeddings(family: Family, config: Config, tensors: dict[str, np.ndarray]) -> bool:
    """Leaves one copy of tied embeddings, and says whether the head is among them.

    A file may hold any of the copies. As in transformers, a head with values of its own is not tied.
    """
    name, head = f"{family.names(config)['embeddings.tokens']}.weight", f"{_HEAD}.weight"
    for copy in (*family.aliases, *[head] * config.tied):
        if copy in tensors and np.array_equal(tensors.setdefault(name, tensors[copy]), tensors[copy]):
            del tensors[copy]
    return config.tied and head not in tensors


class _Reader:
    def __init__(self, family: Family, config: Config, tensors: dict[str, np.ndarray]) -> None:
        self.family, self.config, self.tensors = family, config, tensors
        self.names = {**family.names(config), "head": _HEAD}
        self.wanted: set[str] = set()

    def weight(self, path: jax.tree_util.KeyPath, ours: jax.ShapeDtypeStruct) -> jax.Array:
        keys = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
        numbers, pattern = re.findall(r"\d+", keys), re.sub(r"\d+", "{}", keys)
        if isinstance(experts := self.names.get(pattern), str):
            names = [f"{experts.format(*numbers, i)}.weight" for i in range(ours.shape[0])]
            x = np.stack([self._read(name, ours.shape[1:], transposed=True) for name in names])
        else:
            layer, _, kind = pattern.rpartition(".")
            x = self._of_layer(self.names[layer], numbers, kind, ours.shape)
        return jax.device_put(x.astype(ours.dtype, order="C"))

    def _of_layer(self, source: str | Fused, numbers: list[str], kind: str, shape: tuple[int, ...]) -> np.ndarray:
        layer = source.name if isinstance(source, Fused) else source
        name = f"{layer.format(*numbers)}.{'bias' if kind == 'bias' else 'weight'}"
        transposed = kind == "kernel" and not self.family.inputs_first
        if not isinstance(source, Fused):
            return self._read(name, shape, transposed)
        config = self.config
        ends = np.cumsum([config.heads, config.key_heads, config.key_heads]) * config.head_size
        groups = config.heads if source.by_head else 1
        whole = self._read(name, (*shape[:-1], int(ends[-1])), transposed).reshape(*shape[:-1], groups, -1)
        return np.split(whole, ends[:-1] // groups, axis=-1)[source.part].reshape(shape)

    def _read(self, name: str, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
        self.wanted.add(name)
        if name not in self.tensors:
            return np.zeros(shape, np.float32)  # `assemble` raises, once it knows all that is missing.
        x, stored = self.tensors[name], shape[::-1] if transposed else shape
        if x.shape != stored or not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"The weight {name} is {x.dtype} {x.shape}, but config.json implies floats {stored}.")
        if not (largest := float(abs(x).max())) <= float(jnp.finfo(self.config.param_dtype).max):
            raise ValueError(f"The weight {name} holds {largest}, which is not finite in {self.config.param_dtype}.")
        return x.T if transposed else x
