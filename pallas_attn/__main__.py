"""Checks pallas_attn against the dense formula on this machine's default device, and times it."""

import argparse
import dataclasses
import functools
import logging
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn
from pallas_attn.backends.dispatch import NAMES

BATCH, HEADS, KEY_HEADS = 2, 8, 2
TOLERANCE = 7e-3  # Relative, in the Frobenius norm: about three roundings to bfloat16.
DEFAULT, CUDNN = "default", "cudnn"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    tokens: int
    head_size: int
    is_packed: bool = False  # And has a learned bias.
    is_decoding: bool = False

    def __str__(self) -> str:
        rows = "packed rows" if self.is_packed else "caches" if self.is_decoding else "causal rows"
        heads = f"{HEADS} heads of size {self.head_size} on {KEY_HEADS} key heads"
        return f"{BATCH} {rows} of {self.tokens} tokens, {heads}" + ", learned bias" * self.is_packed

    def inputs(self) -> dict[str, Array]:
        """Query, key, value, the bias if there is one, and the output's cotangent."""
        by_query = BATCH, 1 if self.is_decoding else self.tokens, HEADS, self.head_size
        by_key = BATCH, self.tokens, KEY_HEADS, self.head_size
        shapes: dict[str, tuple[int, ...]] = {"d_out": by_query, "query": by_query, "key": by_key, "value": by_key}
        if self.is_packed:
            shapes["bias"] = 1, HEADS, self.tokens, self.tokens
        rng = np.random.default_rng(0)
        return {name: jnp.asarray(rng.standard_normal(shape), jnp.bfloat16) for name, shape in shapes.items()}

    def call[Result](self, function: Callable[..., Result], x: dict[str, Array]) -> Result:
        if self.is_decoding:
            return function(**x, key_value_seq_lengths=jnp.array([self.tokens, self.tokens // 3], jnp.int32))
        if self.is_packed:
            starts = np.random.default_rng(0).random((BATCH, self.tokens)) < 4 / self.tokens
            return function(**x, is_causal=True, segment_ids=jnp.cumsum(starts, axis=1))
        return function(**x, is_causal=True)


PACKED = Case(tokens=1000, head_size=64, is_packed=True)


def _cudnn(*, segment_ids: Array | None = None, **options: object) -> Array:
    attention: Callable[..., Array] = jax.nn.dot_product_attention
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return attention(**options, mask=mask, implementation="cudnn")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(name: str, case: Case, x: dict[str, Array], d_out: Array) -> dict[str, Array]:
    ours = functools.partial(pallas_attn.dot_product_attention, implementation=None if name == DEFAULT else name)
    forward = functools.partial(case.call, _cudnn if name == CUDNN else ours)
    if case.is_decoding:
        return {"output": forward(x)}
    out, pull = jax.vjp(forward, x)
    return {"output": out} | {f"d {name}": gradient for name, gradient in pull(d_out)[0].items()}


def check(name: str, case: Case) -> bool:
    """Prints the errors and the time of one implementation, and says whether it is right."""
    x = case.inputs()
    d_out = x.pop("d_out")
    if name == DEFAULT:
        choice = case.call(pallas_attn.choose_implementation, x)
        device = jax.devices()[0].device_kind
        print(f"JAX {jax.__version__} on {device}. Implementation: {choice.name}, because {choice.reason}.")
    print(case, flush=True)

    got = _step(name, case, x, d_out)
    with jax.default_matmul_precision("highest"):
        want = _step("reference", case, *jax.tree.map(lambda a: a.astype(jnp.float32), (x, d_out)))
    labels = [label for label in ("output", "d query", "d key", "d value", "d bias") if label in want]
    errors = {n: float(jnp.linalg.norm(got[n] - want[n]) / jnp.linalg.norm(want[n])) for n in labels}
    for label, error in errors.items():
        print(f"  {label:8} error {error:.1e}  {'ok' if error <= TOLERANCE else 'MISMATCH'}")

    times = timeit.repeat(lambda: jax.block_until_ready(_step(name, case, x, d_out)), number=1, repeat=7)
    print(f"{'One token' if case.is_decoding else 'Forward and backward'}: {np.median(times) * 1e3:.2f} ms", flush=True)
    return all(error <= TOLERANCE for error in errors.values())


def _check_all_cases(name: str) -> bool:
    is_gpu = jax.default_backend() == "gpu"
    if name == CUDNN and not is_gpu:
        print("Cannot run: cuDNN needs an NVIDIA GPU.")
        return False
    tokens = 4096 if is_gpu else 256
    is_right = True
    for case in (PACKED, Case(tokens=tokens, head_size=128), Case(tokens=8 * tokens, head_size=128, is_decoding=True)):
        try:
            is_right &= check(name, case)
        except NotImplementedError as refusal:
            print(f"Cannot run: {refusal}")
            is_right = False
    return is_right


def _passes_in_a_process(name: str, seconds: float) -> bool:
    print(f"\n== {name}", flush=True)
    process = subprocess.Popen([sys.executable, "-m", "pallas_attn", "--in-this-process", name])
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()  # Not waited for: a process that is stuck in the driver may never end.
        print(f"No answer in {seconds:g} seconds, so it was stopped.")
        return False
    if status < 0:
        print(f"It crashed with signal {-status}.")
    return status == 0


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Without a working driver there is no device file, but the card is still on the bus. WSL has only `dxg`."""
    on_the_bus = any(vendor.read_text().strip() == "0x10de" for vendor in root.glob("sys/bus/pci/devices/*/vendor"))
    return on_the_bus or any(root.glob("dev/nvidia*")) or (root / "dev/dxg").exists()


def hide_cuda_errors_without_a_gpu() -> None:
    """JAX's CUDA plugin logs a traceback when it finds no driver, which is news only where there is a card."""
    if not has_nvidia_gpu():
        logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "xla_cuda" not in record.getMessage())


def main() -> int:
    parser = argparse.ArgumentParser("python -m pallas_attn", description=__doc__)
    parser.add_argument(
        "--implementation", choices=NAMES, help="checks this one beside the default and cuDNN, each in its own process"
    )
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each of those processes")
    parser.add_argument("--in-this-process", help=argparse.SUPPRESS)
    args = parser.parse_args()
    hide_cuda_errors_without_a_gpu()
    if args.in_this_process:
        return 0 if _check_all_cases(args.in_this_process) else 1
    if not args.implementation:
        return 0 if check(DEFAULT, PACKED) else 1

    # The named one goes last, since a kernel that hangs may leave the card unusable.
    passed = {name: _passes_in_a_process(name, args.timeout) for name in (DEFAULT, CUDNN, args.implementation)}
    print("\n" + ", ".join(f"{name} {'passed' if ok else 'did not pass'}" for name, ok in passed.items()) + ".")
    return 0 if passed[DEFAULT] and passed[args.implementation] else 1


if __name__ == "__main__":
    sys.exit(main())
