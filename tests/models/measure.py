"""Prints the table in the manual: `python -m tests.models.measure [kernel]`, where the kernel can run."""

import sys

import jax
import numpy as np

import models
from tests.models import oracle
from tests.models.helpers import difference, rms_error


def row(name, model, output, expected, gradient, kernel):
    half = model.replace(dtype="bfloat16", implementation=kernel)
    errors = [f"{rms_error(output(x), expected):.1e}" for x in (half, oracle.unfused(half))]
    cells = [name, f"{difference(output(model), expected):.1e}", gradient, *errors]
    print(f"| {' | '.join(cells)} |", flush=True)


def tiny(name, kernel):
    model, batch = oracle.load(name), oracle.packed(oracle.documents(name))
    gradient = oracle.gradient_difference(jax.grad(oracle.objective)(model, batch), oracle.expected_gradients(name))
    output = lambda model: oracle.output(model, batch)
    row(f"tiny {name}", model, output, oracle.expected(name)["output"], f"{gradient:.1e}", kernel)


def real(name, kernel):
    values = oracle.REAL[name]
    output = lambda model: oracle.output(model, oracle.packed(values["documents"]))[:, values["columns"]]
    row(name, models.load(name, implementation="xla"), output, np.array(values["output"]), "", kernel)


def main(kernel="hopper"):
    print("| checkpoint | float32 output | float32 gradients | bfloat16, kernels | bfloat16, dense |")
    print("| --- " * 5 + "|")
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        for name in oracle.TINY:
            tiny(name, kernel)
        for name in oracle.REAL:
            real(name, kernel)


if __name__ == "__main__":
    main(*sys.argv[1:])
