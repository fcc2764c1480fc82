"""Next-token training. A batch is a dict of the model's arguments."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from models.architectures import Decoder, EncoderDecoder

type Trainable = Decoder | EncoderDecoder
type Batch = Mapping[str, Any]


def loss(model: Trainable, batch: Batch) -> Array:
    """The mean cross-entropy of every token that directly follows another of its document."""
    run = model.run(**batch)["decoder"]
    tokens = jnp.asarray(batch["decoder_input_ids" if isinstance(model, EncoderDecoder) else "input_ids"])
    return next_token_loss(model.logits(run.hidden), tokens, run.layout.documents)


@jax.jit
def next_token_loss(logits: Array, tokens: Array, documents: Array) -> Array:
    # The labels move rather than the logits, which are by far the largest array.
    following = jnp.pad(documents[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    counted = (following == documents) & (documents >= 0)
    labels = jnp.where(counted, jnp.roll(tokens, -1, axis=1), 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(counted, losses, 0).sum() / jnp.maximum(counted.sum(), 1)


def adamw(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Clipped AdamW that warms up over a tenth of the run and then decays."""
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, steps // 10, steps, learning_rate / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def make_step(optimizer: optax.GradientTransformation) -> Callable[..., tuple[Any, optax.OptState, Array]]:
    """A jitted `step(model, state, batch) -> (model, state, loss)`, which uses up the model and state it is given."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Any, state: optax.OptState, batch: Batch) -> tuple[Any, optax.OptState, Array]:
        value, gradients = jax.value_and_grad(loss)(model, batch)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    return step


def train[M: Trainable](
    model: M,
    batches: Iterable[Batch],
    steps: int,
    *,
    optimizer: optax.GradientTransformation | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> tuple[M, list[float]]:
    """Returns a trained copy of the model and the loss at each step. Rows are split over all axes of `mesh`."""
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    optimizer = optimizer or adamw(3e-3, steps)
    step, losses = make_step(optimizer), []
    # A copy, because the step uses up what it is given.
    model = jax.device_put(jax.tree.map(jnp.copy, model), mesh and NamedSharding(mesh, PartitionSpec()))
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        state = jax.jit(optimizer.init)(model)
        bar = tqdm(itertools.islice(batches, steps), model.config.implementation, steps, disable=not progress)
        for batch in bar:
            model, state, value = step(model, state, _split(batch, mesh) if mesh else batch)
            losses.append(value)
            # An earlier step's loss, so that the device is not left idle while the bar is drawn.
            bar.set_postfix(loss=f"{losses[-2:][0]:.3f}", refresh=False)
    return model, [float(value) for value in losses]


def _split(batch: Batch, mesh: Mesh) -> Batch:
    if (rows := len(batch["input_ids"])) % mesh.size:
        raise ValueError(f"A batch of {rows} rows cannot be split evenly over {mesh.size} devices.")
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
