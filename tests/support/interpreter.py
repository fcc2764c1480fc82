"""Runs the kernels on a CPU, under JAX's Mosaic GPU interpreter with race detection.

As shipped, the interpreter treats wgmma as instantaneous and lacks several things that the kernels
use. This supplies them, through JAX's private modules.
"""

import collections
import contextlib
import functools
import threading
import types
from unittest import mock

import jax
import numpy as np
from jax._src import callback, core
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory
from jax._src.state import indexing
from jax._src.state.types import AbstractRef
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends import dispatch
from pallas_attn.backends.mosaic import refs
from pallas_attn.backends.tma import unpadded
from pallas_attn.core.target import Target
from pallas_attn.transforms.primitives import Call
from tests.support import tensor_memory

# With so few multiprocessors, even small cases make each block claim several items.
CARDS = {
    "blackwell": Target("cuda", "B200", (10, 0), cores=2),
    "hopper": Target("cuda", "H100", (9, 0), cores=2),
    "ampere": Target("cuda", "RTX 4090", (8, 9), cores=2),
}
ONE_LAUNCH, ONE_STORE, ATOMIC = threading.Lock(), threading.Lock(), threading.Lock()
RULES = {}
STOCK_INTERPRET = jaxpr_interpret.JaxprInterpreter.interpret
STOCK_STORE, STOCK_CALLBACK = gpu_callbacks.copy_smem_to_gmem, callback.io_callback_impl
STOCK_TO_INT, STOCK_RUN = shared_memory._to_int, Call.run
in_flight = collections.defaultdict(collections.deque)  # For each warpgroup, the wgmmas it has not waited for.
copying = collections.defaultdict(collections.deque)  # Likewise for cp.async.


class Window:
    """Part of a simulated buffer, as one warpgroup reaches it."""

    def __init__(self, thread, key, transforms=()):
        self.memory, self.thread = gpu_callbacks._get_shared_memory(), thread
        self.key = gpu_callbacks.HostAllocationKey.from_array(key)
        layouts = ("UntilingTransform", "UnswizzleRef")
        self.access = self.memory.access(
            self.key, jax.tree.map(int, tuple(t for t in transforms if type(t).__name__ not in layouts))
        )

    def read(self):
        return np.array(self.memory.get_buffer_content(self.key, self.access, self.thread)[0])

    def write(self, value):
        self.memory.store_buffer_content(self.key, self.access, np.asarray(value), self.thread)

    def note_async_read(self, source_info):
        """Tells the race detector that the tensor cores read this now. They borrow the clock of an unused warp."""
        with self.memory.lock:
            clock = self.memory.clocks[self.thread]
            clock.inc(self.memory.thread_to_vc_position(self.thread.warp(0)))
            now = clock.async_smem_clock.copy()
        gpu_callbacks.get_races().check_read(self.thread, now, self.key, self.access, source_info=source_info)


def on_host(interpreter, token, action, *args, result=None):
    """Stages `action(thread, *args)` in program order. Returns the next token and a list of results."""

    @gpu_callbacks.fail_on_exception
    def run(token, thread, args):
        value = action(thread, *args)
        return token, [] if result is None else [value]

    shapes = [] if result is None else [jax.ShapeDtypeStruct(result.shape, result.dtype)]
    return callback.io_callback(run, (gpu_callbacks.TOKEN_SHAPE_DTYPE, shapes), token, interpreter.thread, args)


def rule(primitive):
    return lambda function: RULES.setdefault(primitive, function)


def finish_matmuls(thread, keep):
    while len(in_flight[thread]) > keep:
        _, factors, source_info = in_flight[thread].popleft()
        for window, at_issue in factors:
            window.note_async_read(source_info)
            if window.read().tobytes() != at_issue.tobytes():
                raise RuntimeError("Race: a factor changed while its wgmma was in flight.")


@rule(primitives.wgmma_ref_p)
def _wgmma(interpreter, eqn, token, *values):
    trees = [eqn.params[f"{name}_transforms_tree"] or jax.tree.structure(()) for name in ("acc", "a", "b")]
    transforms = jax.tree_util.treedef_tuple(trees).unflatten(values[3:])
    operands = [
        jaxpr_interpret.resolve_ref(var.aval, value, tuple(t)) if isinstance(var.aval, AbstractRef) else value
        for var, value, t in zip(eqn.invars, values, transforms, strict=False)
    ]

    def issue(thread, total, *factors):
        total, shared, matrices = Window(thread, *total), [], []
        for factor in factors:
            if isinstance(factor, tuple):
                window = Window(thread, *factor)
                window.note_async_read(eqn.source_info)
                shared.append((window, window.read()))
            matrices.append(np.asarray(shared[-1][1] if isinstance(factor, tuple) else factor, np.float64))
        # Rounded once, so that as on the card a·bᵀ and b·aᵀ agree in every bit.
        total.write((total.read() + matrices[0] @ matrices[1]).astype(np.float32))
        in_flight[thread].append((total.key, shared, eqn.source_info))

    return on_host(interpreter, token, issue, *operands)


@rule(primitives.wgmma_wait_p)
def _wgmma_wait(interpreter, eqn, token):
    return on_host(interpreter, token, lambda thread: finish_matmuls(thread, eqn.params["n"]))


@rule(primitives.wgmma_accumulator_deref_p)
def _load_accumulator(interpreter, eqn, token, key):
    def load(thread, key):
        finish_matmuls(thread, eqn.params["wait_n"])
        total = Window(thread, key)
        if any(total.key == busy for busy, _, _ in in_flight[thread]):
            raise RuntimeError("Race: an accumulator was read while its wgmma was in flight.")
        return total.read()

    return on_host(interpreter, token, load, key, result=eqn.outvars[0].aval)


@rule(primitives.wgmma_accumulator_store_p)
def _store_accumulator(interpreter, eqn, token, key, value):
    return on_host(interpreter, token, lambda thread, key, x: Window(thread, key).write(x), key, value)[0], [value]


@rule(primitives.copy_gmem_to_smem_p)
def _load(interpreter, eqn, token, *values):
    assert not eqn.params["has_user_predicate"]
    if eqn.params["has_barrier"]:
        return interpreter._interpret_copy_gmem_to_smem_p(eqn, token, lambda: list(values))
    return _start_cp_async(interpreter, eqn, token, *values)


def _start_cp_async(interpreter, eqn, token, source, target, *leaves):
    """The target holds NaN until the copy is waited for. Unlike TMA, cp.async may not cross an array's edge."""
    transforms = jax.tree_util.treedef_tuple(
        [eqn.params[f"{name}_transforms_treedef"] for name in ("src", "dst")]
    ).unflatten(leaves)

    def start(thread, source, target):
        tile, target = Window(thread, *source).read(), Window(thread, *target)
        assert tile.shape == target.access.shape, "cp.async reads out of bounds"
        target.write(np.full_like(tile, np.nan))
        copying[thread].append((target, tile))

    return on_host(interpreter, token, start, (source, transforms[0]), (target, transforms[1]))


@rule(primitives.wait_gmem_to_smem_p)
def _wait_for_cp_async(interpreter, eqn, token):
    def wait(thread):
        while len(copying[thread]) > eqn.params["n"]:
            Window.write(*copying[thread].popleft())

    return on_host(interpreter, token, wait)


@rule(primitives.mma_p)
def _mma(interpreter, eqn, token, total, a, b):
    return token, [total + a.astype(total.dtype) @ b.astype(total.dtype)]


@rule(primitives.atomic_store_p)
def _atomic_add(interpreter, eqn, token, *values):
    def add(thread, key, transforms, tile):
        with ATOMIC:
            target = Window(thread, key, transforms)
            target.write(target.read() + tile)

    return on_host(interpreter, token, add, *eqn.params["args_tree"].unflatten(values))


@rule(primitives.inline_mgpu_p)
def _inline(interpreter, eqn, token, *values):
    if eqn.params["mgpu_fn"].__name__ == "relabel":
        return token, values
    if eqn.params["mgpu_fn"].__name__ == "widen":
        return token, [values[0].astype(np.float32)]
    if eqn.params["mgpu_fn"].__name__ == "vote":
        return token, [values[0].max()]
    assert eqn.params["mgpu_fn"].__name__ == "claim"

    def claim(thread, counter, mailbox):
        counter, size = Window(thread, counter), eqn.invars[1].aval.shape
        with ATOMIC:
            before = counter.read()
            counter.write(before + 1)
        Window(thread, mailbox, [indexing.NDIndexer.from_indices_shape((slice(0, 1),), size)]).write(before)

    return on_host(interpreter, token, claim, *values)


class AddingStore(gpu_callbacks.AsyncCopySmemToGmemTask):
    def __call__(self, tma_thread):
        memory, target = gpu_callbacks._get_shared_memory(), self.dst_allocation_key
        self.pre_read(tma_thread, memory)
        tile = memory.get_buffer_content(self.src_allocation_key, self.src_access, self.thread)[0]
        self.write_clock = self.clock.copy()  # Sums commute, so the target is not checked for races.
        if inside := gpu_callbacks._clip_store_to_shape(
            self.dst_access, tile, memory.buffer_shape_and_dtype(target).shape
        ):
            with ATOMIC:
                total = memory.get_buffer_content(target, inside[0], self.thread)[0] + inside[1]
                memory.store_buffer_content(target, inside[0], total, self.thread)
        self.post_write(tma_thread, memory)


def _store(*, reduction_op, **arguments):
    task = AddingStore if reduction_op else AddingStore.__base__
    with ONE_STORE, mock.patch.object(gpu_callbacks, "AsyncCopySmemToGmemTask", task):
        return STOCK_STORE(reduction_op=None, **arguments)


def _interpret(interpreter, jaxpr, token, *args):
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def value_of(atom):
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        if eqn.primitive in RULES:
            token, results = RULES[eqn.primitive](interpreter, eqn, token, *map(value_of, eqn.invars))
        else:
            used = list({atom: None for atom in eqn.invars if not isinstance(atom, core.Literal)})
            alone = types.SimpleNamespace(constvars=[], invars=used, eqns=[eqn], outvars=eqn.outvars)
            token, results = STOCK_INTERPRET(interpreter, alone, token, *map(value_of, used))
        values.update(zip(eqn.outvars, results, strict=True))
    return token, [value_of(atom) for atom in jaxpr.outvars]


def _call_with_numpy(*args, callback, **options):
    """JAX would put each argument of each simulated instruction on a device, which takes most of the time."""
    function = getattr(callback, "callback_func", None)
    if getattr(function, "func", function).__module__ not in (gpu_callbacks.__name__, __name__):
        return STOCK_CALLBACK(*args, callback=callback, **options)
    results = callback(*(np.array(x)[()] for x in args))
    return [np.asarray(x, np.int32 if isinstance(x, int) else None) for x in results]


def _leave_barrier(barrier):
    """JAX 0.11 objects to a last phase that nobody waits for. Hardware and later versions do not."""
    with barrier.cv:
        barrier.ref_count -= 1


@functools.cache
def _interpreted(call):
    def traced(*leaves):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            return STOCK_RUN(call, "cuda", *leaves)

    return jax.jit(traced, compiler_options={"xla_allow_excess_precision": False})  # A kernel's casts all round.


def _run(call, platform, *leaves):
    """The interpreter's effects cannot pass through `checkpoint` or `shard_map`, so each pass runs in a callback."""
    if call.arguments(leaves).problem.settings.implementation not in dispatch.KERNELS:
        return STOCK_RUN(call, platform, *leaves)

    def run(*arrays):
        with ONE_LAUNCH:
            in_flight.clear()
            return jax.device_get(_interpreted(call)(*map(np.asarray, arrays)))

    return jax.pure_callback(run, jax.tree.leaves(call.results(leaves)), *leaves)


@contextlib.contextmanager
def installed(name, capture):
    """Makes `implementation=name` run. Races are only printed, so `capture` is pytest's `capsys`."""
    patches = [
        (Call, "run", _run),
        # The interpreter knows no layouts, so one buffer serves for both of them.
        (unpadded, "two_views", lambda shape, dtype: (refs.matrices(shape, dtype),)),
        (Target, "of", lambda platform=None: CARDS[name] if platform in (None, "cuda") else Target(platform, platform)),
        (jaxpr_interpret.JaxprInterpreter, "interpret", _interpret),
        (gpu_callbacks, "copy_smem_to_gmem", _store),
        (callback, "io_callback_impl", _call_with_numpy),
        (shared_memory, "_to_int", lambda x: int(x) if isinstance(x, np.integer) else STOCK_TO_INT(x)),
        *tensor_memory.PATCHES,
    ]
    if jax.__version_info__ < (0, 12):
        patches.append((shared_memory.Barrier, "deallocate", _leave_barrier))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
    printed = capture.readouterr().out
    assert "RACE DETECTED" not in printed, printed
