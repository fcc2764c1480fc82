"""Train a decoder, or an encoder on masked tokens, on text packed into rows."""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from .. import text, training
from ..architectures import Decoder, Encoder, inputs
from ..config import Config
from ..hub import byte_tokenizer, saving
from ..hub.loading import load
from ..hub.tokenizer import Tokenizer
from . import options

# Gives the same batches at every call.
type Batches = Callable[[], Iterator[dict[str, np.ndarray]]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", help="UTF-8 text, split at blank lines (default: Python's reference)")
    parser.add_argument("--model", help="a Hugging Face name or folder (default: a new decoder of bytes)")
    options.add_revision(parser)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="save the trained model there")
    for name, default, meaning in [
        ("steps", 200, "updates of the weights"),
        ("batch", 8, "rows in a step"),
        ("length", 128, "tokens in a row"),
        ("layers", 2, "of a new model"),
        ("heads", 4, "of a new model, each of 32 features"),
        ("devices", 1, "to split each batch over"),
    ]:
        parser.add_argument(f"--{name}", type=options.positive, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--learning-rate", type=float, help="at its peak (default: 3e-3, or 3e-5 with --model)")
    parser.add_argument("--seed", type=options.seed, default=0)
    parser.add_argument("--no-dropout", action="store_true", help="leave out the checkpoint's attention dropout")
    parser.add_argument("--against", metavar="IMPLEMENTATION", help="repeat the run with it, on one device")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the loss curves, as .png, .svg or .pdf")
    options.add_runtime(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    texts = text.paragraphs(arguments.files)
    model, batches = _from_checkpoint(arguments, texts) if arguments.model else _from_scratch(arguments, texts)
    if arguments.output:
        saving.check_saveable(model, arguments.output)
    variants = [model, *([model.replace(implementation=arguments.against)] if arguments.against else [])]
    for variant in variants:  # Tracing finds an implementation that cannot run, before the first run rather than after.
        jax.eval_shape(variant, np.zeros((1, 2), np.int32))
    key = None if arguments.no_dropout else jax.random.key(arguments.seed)
    mesh = jax.make_mesh((arguments.devices,), ("rows",)) if arguments.devices > 1 else None
    optimizer = training.adamw(arguments.learning_rate or (3e-5 if arguments.model else 3e-3), arguments.steps)
    curves = []
    for variant, devices in zip(variants, [mesh, None], strict=False):
        name = variant.config.implementation or "default"
        trained, losses = training.train(
            variant, batches(), arguments.steps, optimizer=optimizer, mesh=devices, key=key
        )
        if arguments.output and variant is model:
            saving.save(trained, arguments.output, extra_files=None if arguments.model else byte_tokenizer.files())
        del trained  # The next run needs its memory.
        print(f"{name}: loss {losses[0]:.4f} at step 1, {losses[-1]:.4f} at step {len(losses)}")
        curves.append((name, losses))
    if arguments.against:
        (_, first), (_, second) = curves
        print(f"largest difference in loss: {np.abs(np.subtract(first, second)).max():.2e}")
    if arguments.plot:
        _plot(curves, arguments.plot)


def _check(arguments: argparse.Namespace) -> None:
    """What would otherwise fail, or be found useless, only after the run."""
    if arguments.revision and not arguments.model:
        raise ValueError("--revision needs --model.")
    if arguments.length < 2:
        raise ValueError("--length must be at least 2: one token to read and one to predict.")
    if arguments.learning_rate is not None and not 0 < arguments.learning_rate < math.inf:
        raise ValueError(f"--learning-rate must be a positive number, got {arguments.learning_rate}.")
    if arguments.devices > jax.device_count():
        raise ValueError(f"--devices is {arguments.devices}, but JAX sees {jax.device_count()}.")
    if (plot := arguments.plot) and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ValueError(f"--plot must be a .png, .svg or .pdf file in a folder that exists, got {plot}.")


def _from_scratch(arguments: argparse.Namespace, texts: list[str]) -> tuple[Decoder, Batches]:
    rows = text.pack([text.byte_tokens(part) for part in texts], arguments.length)
    return _new_model(arguments), lambda: text.batches(rows, arguments.batch, arguments.seed)


def _from_checkpoint(arguments: argparse.Namespace, texts: list[str]) -> tuple[Decoder | Encoder, Batches]:
    model = load(arguments.model, param_dtype="float32", revision=arguments.revision, **options.runtime(arguments))
    if not (isinstance(model, Decoder) or (isinstance(model, Encoder) and model.config.masked_head)):
        raise ValueError(
            f"This command trains decoders, and encoders with a head for masked tokens. {arguments.model} is neither."
        )
    tokenizer = Tokenizer(arguments.model, revision=arguments.revision)
    documents = tokenizer.encode(texts)
    # Before the run, rather than at the first long row.
    inputs.check_positions(model.config, min(arguments.length, max(map(len, documents))) - 1)
    rows = text.pack(documents, arguments.length)
    batches = functools.partial(text.batches, rows, arguments.batch, arguments.seed)
    if isinstance(model, Decoder):
        return model, batches
    special = tokenizer.special_ids
    if (mask := special.get("[MASK]", special.get("<mask>"))) is None:
        raise ValueError(f"The tokenizer of {arguments.model} has neither [MASK] nor <mask>.")
    vocab_size = model.config.vocab_size
    return model, lambda: text.masked(batches(), mask, vocab_size, special=special.values(), seed=arguments.seed)


def _new_model(arguments: argparse.Namespace) -> Decoder:
    heads = arguments.heads
    config = Config(
        vocab_size=text.BYTE_VOCAB_SIZE,
        width=32 * heads,
        mlp_width=96 * heads,
        layers=arguments.layers,
        heads=heads,
        kv_heads=heads // math.gcd(heads, 2),
        head_size=32,
        **options.runtime(arguments),
    )
    return Decoder(config, rngs=nnx.Rngs(arguments.seed))


def _plot(curves: list[tuple[str, list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and most runs draw nothing.

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    for (name, losses), style in zip(curves, ["-", "--"], strict=False):
        axes.plot(range(1, len(losses) + 1), losses, style, label=name)
    axes.legend()
    figure.savefig(path)
