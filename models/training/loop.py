"""The training step, and a loop around it."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Sized
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.backend import backends
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from ..architectures import Architecture, EncoderDecoder, inputs
from ..layers.stack import subkey
from .losses import Batch, checked_labels, loss


class Step[M](Protocol):
    def __call__(
        self, model: M, state: optax.OptState, batch: Batch, key: Array | None = None
    ) -> tuple[M, optax.OptState, Array]: ...


def adamw(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Clipped AdamW that warms up over a tenth of the run and then decays."""
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, steps // 10, steps, learning_rate / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def make_step[M: Architecture](optimizer: optax.GradientTransformation) -> Step[M]:
    """A jitted `step(model, state, batch, key=None) -> (model, state, loss)`, which uses up the model and state."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        model: M, state: optax.OptState, batch: Batch, key: Array | None = None
    ) -> tuple[M, optax.OptState, Array]:
        value, gradients = jax.value_and_grad(loss)(model, batch, key)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    return step


def train[M: Architecture](
    model: M,
    batches: Iterable[Batch],
    steps: int,
    *,
    optimizer: optax.GradientTransformation | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
    progress: bool = True,
) -> tuple[M, list[float]]:
    """Returns a trained copy of the model and the loss at each step. Rows are split over all axes of `mesh`.

    With a `key`, the model's attention dropout applies, with another mask at each step.
    """
    _check_run(model, batches, steps)
    optimizer = optimizer or adamw(3e-3, steps)
    step: Step[M] = make_step(optimizer)
    losses = []
    # A copy, because the step uses up what it is given.
    model = jax.device_put(jax.tree.map(jnp.copy, model), mesh and NamedSharding(mesh, PartitionSpec()))
    with _on(mesh):
        state = jax.jit(optimizer.init)(model)
    with tqdm(
        itertools.islice(batches, steps), desc=model.config.implementation, total=steps, disable=not progress
    ) as bar:
        for number, batch in enumerate(bar):
            batch, step_key = _checked(model, batch), subkey(key, number)
            with _on(mesh):
                model, state, value = step(model, state, _split(batch, mesh) if mesh else batch, step_key)
            losses.append(value)
            # An earlier step's loss, so that the device is not left idle while the bar is drawn.
            bar.set_postfix(loss=f"{(earlier := float(losses[-2:][0])):.3f}", refresh=False)
            if not math.isfinite(earlier):  # An optimiser may have skipped that step.
                _check_weights(model, len(losses))
    _check_weights(model, len(losses))
    if len(losses) < steps:
        warnings.warn(f"The batches ran out after {len(losses)} of {steps} steps.", stacklevel=2)
    return model, [float(value) for value in losses]


def _on(mesh: Mesh | None) -> contextlib.AbstractContextManager[None]:
    return jax.set_mesh(mesh) if mesh else contextlib.nullcontext()


def _check_run(model: Architecture, batches: Iterable[Batch], steps: int) -> None:
    if model.config.param_dtype == jnp.float16:
        raise ValueError("Weights in float16 are too coarse to train. Load the model with param_dtype='float32'.")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    if isinstance(batches, Sized) and len(batches) < steps:
        raise ValueError(f"{steps} steps need as many batches, got {len(batches)}. itertools.cycle repeats them.")


def _checked(model: Architecture, batch: Batch) -> Batch:
    """The jitted step cannot look at values. The host does, while the device is busy with the step before."""
    if any(isinstance(x, Array) and not x.is_fully_addressable for x in batch.values()):
        return batch
    batch = jax.device_get(dict(batch))
    with jax.default_device("cpu" if "cpu" in backends() else None):  # JAX_PLATFORMS=cuda leaves the CPU out.
        for side in ("", "decoder_") if isinstance(model, EncoderDecoder) else ("",):
            ids, mask, segments = (batch.get(side + name) for name in ("input_ids", "attention_mask", "segment_ids"))
            if ids is None:
                raise ValueError(f"A batch needs {side}input_ids, but this one has only {', '.join(batch)}.")
            _, layout = inputs.tokens_and_layout(model.config, ids, mask=mask, segment_ids=segments, prefix=side)
        checked_labels(model, batch, layout)
    return {name: np.asarray(x, np.int32) for name, x in batch.items() if x is not None}


def _check_weights(model: Architecture, steps: int) -> None:
    if not _is_finite(model):
        raise ValueError(f"Training diverged: the weights are not finite after {steps} steps. Lower the learning rate.")


@jax.jit
def _is_finite(model: Architecture) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(model)]).all()


def _split(batch: Batch, mesh: Mesh) -> Batch:
    if (rows := np.shape(batch["input_ids"])[0]) % mesh.size:
        raise ValueError(f"A batch of {rows} rows cannot be split evenly over {mesh.size} devices.")
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
