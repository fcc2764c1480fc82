"""Which document each token belongs to, and where in it the token stands."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..tracing import known


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    positions: Array  # [B, T], from zero in each document.
    segments: Array | None = None  # [B, T], negative for padding. None: each row is one whole document.
    offset: Array | None = None  # [B], with a cache: the slot that lines up with the first column.
    lengths: Array | None = None  # [B], with a cache: the slots in use once these tokens are in.

    @staticmethod
    @jax.jit
    def of(tokens: Array, *, segments: Array | None = None, mask: Array | None = None) -> "Layout":
        if mask is not None:
            segments = jnp.where(mask, 0 if segments is None else segments, -1)
        if segments is None:
            return Layout(positions=_columns(tokens))
        return Layout(positions=jnp.where(segments >= 0, count_earlier(segments), 0), segments=segments)

    @property
    def documents(self) -> Array:
        return jnp.zeros_like(self.positions) if self.segments is None else self.segments

    @property
    def real(self) -> Array:
        return self.documents >= 0

    @property
    def last(self) -> Array:
        """The column of each row's last real token."""
        return jnp.where(self.real, _columns(self.positions), 0).max(1)

    def check_unbroken(self, who: str) -> None:
        if self.segments is None or not known(self.segments, self.positions):
            return
        segments, positions = np.asarray(self.segments), np.asarray(self.positions)
        if (resumed := (segments[:, 1:] != segments[:, :-1]) & (positions[:, 1:] > 0)).any():
            row, column = np.argwhere(resumed)[0] + (0, 1)
            raise ValueError(
                f"{who} needs each document's tokens side by side, but in row {row} one resumes at column {column}."
            )


def _columns(like: Array) -> Array:
    return jnp.zeros_like(like, jnp.int32) + jnp.arange(like.shape[1], dtype=jnp.int32)


def count_earlier(*labels: Array) -> Array:
    """For each token, how many earlier ones in its row agree with it in every one of `labels`."""
    origins, starts = _runs(*labels)
    return _unsort(origins, _columns(starts) - starts)


def first_columns(documents: Array) -> Array:
    """For each token, the column at which its document begins."""
    origins, starts = _runs(documents)
    return _unsort(origins, jnp.take_along_axis(origins, starts, axis=1))


def _runs(*labels: Array) -> tuple[Array, Array]:
    """With each row sorted by `labels`: the column that a token came from, and where the run of its like starts."""
    columns = _columns(labels[0])
    *ordered, origins = lax.sort((*labels, columns), num_keys=len(labels))
    opens_run = jnp.stack([x != jnp.roll(x, 1, axis=1) for x in ordered]).any(0)
    return origins, lax.cummax(jnp.where(opens_run, columns, 0), axis=1)


def _unsort(origins: Array, values: Array) -> Array:
    _, in_place = lax.sort((origins, values))
    return in_place
