"""`python -m pallas_attn`."""

import logging
import os
import subprocess
import sys

import jax
import pytest

import pallas_attn
from pallas_attn import __main__ as self_check


@pytest.fixture
def command(pytestconfig):
    def run(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
        words = [sys.executable, "-m", "pallas_attn", *arguments]
        return subprocess.run(words, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_it_shows_only_its_result(command):
    result = command()
    assert (result.returncode, result.stdout.count(" ok\n")) == (0, 5)
    assert self_check.has_nvidia_gpu() or not result.stderr


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n", True),
        ("sys/bus/pci/devices/0000:01:00.0/vendor", "0x8086\n", False),
        ("dev/nvidiactl", "", True),
        ("dev/dxg", "", True),
    ],
)
def test_a_card_is_found_with_or_without_its_driver(tmp_path, file, text, expected):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    assert self_check.has_nvidia_gpu(tmp_path) == expected


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_broken_driver_is_reported_only_beside_a_card(has_gpu, monkeypatch, caplog):
    logger = logging.getLogger("jax._src.xla_bridge")
    monkeypatch.setattr(logger, "filters", [])
    monkeypatch.setattr(self_check, "has_nvidia_gpu", lambda: has_gpu)
    self_check.hide_cuda_errors_without_a_gpu()
    logger.error("Exception when calling %s.initialize()", "jax_plugins.xla_cuda13")
    logger.warning("A Google TPU may be present on this machine")
    assert ("xla_cuda13" in caplog.text, "TPU" in caplog.text) == (has_gpu, True)


def test_a_wrong_result_does_not_pass(monkeypatch, capsys):
    right = pallas_attn.dot_product_attention

    def wrong(implementation, **options):
        return right(**options, implementation="reference") * (1.1 if implementation == "xla" else 1)

    monkeypatch.setattr(pallas_attn, "dot_product_attention", wrong)
    assert not self_check.check("xla", self_check.Case(tokens=9, head_size=8, is_decoding=True))
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.slow
def test_a_named_implementation_is_checked_beside_the_default_and_cudnn(command):
    result = command("--implementation", "xla")
    cudnn = "passed" if jax.default_backend() == "gpu" else "did not pass"
    assert result.stdout.endswith(f"default passed, cudnn {cudnn}, xla passed.\n")
    assert result.stdout.rpartition("== xla")[2].count(" ok\n") == 5 + 4 + 1
    assert result.returncode == 0


def test_a_process_that_does_not_answer_is_stopped(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pallas_attn", "--implementation", "hopper", "--timeout", "0.01"])
    assert self_check.main() == 1
    assert capsys.readouterr().out.count("No answer in 0.01 seconds") == 3
