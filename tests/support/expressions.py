"""Random masks and biases, written as a user might write them."""

import jax
import jax.numpy as jnp
import numpy as np

INTEGERS = ("int32", "int32", "int32", "int8", "uint8", "int16", "uint32")
FLOATS = ("float32", "float32", "bfloat16", "float16")
COMPARISONS = (jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal)
SMOOTH = (
    jnp.tanh,
    jnp.sin,
    jnp.negative,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jax.nn.relu,
    lambda x: jnp.log1p(abs(x)),
    lambda x: jnp.sqrt(1 + x * x),
    lambda x: jnp.exp(-(x**2)),
    lambda x: (1 + abs(x)) ** -0.7,
    lambda x: jnp.clip(x, -0.5, 0.8),
)


def captured(batch, heads, queries, keys):
    """The floats that a bias may learn."""
    rng = np.random.default_rng(0)
    shapes = (batch, heads, queries, 1), (batch, 1, 1, keys), (heads, 1, keys), (heads, 1, 1), (queries, keys), ()
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


class Expressions:
    """Equal seeds give equal expressions. With `wild`, integers may overflow, and floats be narrow, infinite or NaN.

    A mask uses only operations that round alike everywhere, since the last bit of any other may decide a comparison.
    """

    def __init__(self, seed, learned, *, wild=False):
        self.rng, self.learned, self.wild = np.random.default_rng(seed), learned, wild
        (self.batch, self.heads, self.queries, _), self.keys = learned[0].shape, learned[1].shape[-1]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sides(self, make):
        """One array along the queries and one along the keys."""
        return make(self.queries)[..., :, None], make(self.keys)[..., None, :]

    def vector(self, n):
        outer = self.pick((), (), (self.batch, 1), (self.heads,))
        runs = np.cumsum(self.rng.random((*outer, n)) < 0.1, -1)
        return self.pick(jnp.arange(n), jnp.arange(n) // 7, jnp.asarray(runs), jnp.where(runs % 2, runs, -1))

    def integer(self, depth):
        if not depth:
            return self.pick(jnp.subtract, jnp.subtract, jnp.add, jnp.maximum)(*self.sides(self.vector))
        x, number = self.integer(depth - 1), int(self.rng.integers(2, 12))
        options = [
            lambda: abs(x),
            lambda: x % number,
            lambda: x // self.pick(number, -number),
            lambda: x * self.pick(*self.sides(self.vector)),
            lambda: self.pick(jnp.minimum, jnp.subtract, jnp.bitwise_and)(x, self.integer(depth - 1)),
            lambda: jnp.where(self.mask(depth - 1), x, -number),
            lambda: self.moved(x),
        ]
        wild = [
            lambda: (x.astype(self.pick(*INTEGERS)) * number).astype(int),
            lambda: x * 2**27 + 2**30,
            lambda: self.pick(jnp.floor_divide, jnp.remainder, jnp.left_shift, jnp.right_shift)(x, self.integer(0)),
            lambda: self.pick(jnp.floor, jnp.ceil, jnp.round)(self.exact(depth - 1)).astype(int),
        ]
        return self.pick(*options, *wild * self.wild)()

    def exact(self, depth):
        """Floats."""
        x = (self.integer(depth) / 4).astype(self.pick(*FLOATS) if self.wild else "float32")
        if self.wild:
            odd = self.rng.choice([0, 1, -2, np.inf, -np.inf, np.nan], self.keys, p=[0.1, 0.4, 0.44, 0.02, 0.02, 0.02])
            x = self.pick(jnp.add, jnp.multiply, jnp.maximum)(x, odd.astype(x.dtype))
        return x

    def mask(self, depth):
        if not depth:
            return self.pick(*COMPARISONS)(*self.sides(self.vector))
        return self.pick(
            lambda: self.pick(*COMPARISONS)(self.integer(depth - 1), int(self.rng.integers(-3, 20))),
            lambda: self.pick(*COMPARISONS)(self.exact(depth - 1), 1.5),
            lambda: self.pick(jnp.logical_and, jnp.logical_or, jnp.not_equal)(self.mask(depth - 1), self.mask(0)),
            lambda: ~self.mask(depth - 1) | (self.pick(*self.sides(self.vector)) < 3),
            lambda: jnp.tril(self.whole(self.mask(depth - 1)), int(self.rng.integers(-9, 20))),
            lambda: self.mask(depth - 1) & (self.rng.random((self.queries, self.keys)) < 0.9),
            lambda: self.moved(self.mask(depth - 1)),
        )()

    def bias(self, depth):
        if not depth:
            return self.pick(jnp.subtract, jnp.multiply)(self.learned[0], self.pick(*self.learned[1:3]))
        x = self.bias(depth - 1)
        return self.pick(
            lambda: self.pick(*SMOOTH)(x),
            lambda: self.pick(*SMOOTH)(x) * self.pick(*self.learned),
            lambda: self.pick(jnp.add, jnp.maximum, jnp.logaddexp)(x, self.bias(depth - 1)),
            lambda: x + jnp.tanh(self.learned[3] * self.integer(depth - 1) / 16),
            lambda: jnp.where(self.mask(depth - 1), x, self.pick(*self.learned)),
            lambda: self.moved(x),
        )()

    def whole(self, x):
        return jnp.broadcast_to(x, (self.batch, self.heads, self.queries, self.keys))

    def moved(self, x):
        """Rearranged, in ways that fuse and in ways that cannot."""
        x = self.whole(x)
        return self.pick(
            lambda: jnp.flip(x, self.pick(0, -1, -2)),
            lambda: x[0, :1],
            lambda: x.reshape(-1, self.queries // 2, 2, self.keys).swapaxes(1, 2).reshape(x.shape),
            lambda: jnp.tile(x[..., 1::2], 2),
            lambda: jnp.repeat(jax.lax.dynamic_slice_in_dim(x, jnp.int32(3), self.queries // 2, -2), 2, -2),
            lambda: x.max(1, keepdims=True),
            lambda: jnp.roll(x, 5, -1),
            lambda: x.mT.reshape(x.shape),
        )()
