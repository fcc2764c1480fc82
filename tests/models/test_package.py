"""The folder as a whole."""

import re
import shutil
import subprocess
import sys

import pytest

import pallas_attn
from tests.models import oracle

LAYERS = [
    {"config", "text", "tracing"},
    {"layers"},
    {"architectures"},
    {"families", "generation", "training", "comparison"},
    {"hub"},
    {"retrieval"},
    {"commands"},
]


@pytest.fixture
def sources(pytestconfig):
    folder = pytestconfig.rootpath / "models"
    return {path.relative_to(folder): path.read_text(encoding="utf-8") for path in folder.rglob("*.py")}


def test_a_copy_under_another_name_runs(tmp_path, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "models", tmp_path / "project/networks")
    (tmp_path / "models.py").write_text("raise ImportError('the copy imported the original')")
    (tmp_path / "pallas_attn").symlink_to(pallas_attn.__path__[0])
    program = f"""
from project import networks
from project.networks.commands import main
print(networks.load({str(oracle.FOLDER / "gpt2")!r}).config.layers, networks.text.byte_tokens("a"))
main(["--help"])
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.stdout.startswith("3 [256, 97]\nusage: python -m project.networks "), result.stderr


def test_only_the_public_names_of_the_library_are_used(sources):
    used = {name for source in sources.values() for name in re.findall(r"\bpallas_attn\.(\w+)", source)}
    assert used <= set(pallas_attn.__all__)


def test_a_folder_imports_only_from_lower_ones(sources):
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path, source in sources.items():
        if (own := path.parts[0].removesuffix(".py")) in level:
            for module, names in re.findall(rf"^from \.{{{len(path.parts)}}}(?!\.)(\w*)\S* import (.*)", source, re.M):
                assert all(level[x] < level[own] for x in ([module] if module else names.split(", "))), path
