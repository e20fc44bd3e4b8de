"""Runs every cell of the notebook, the install included, in a new environment with Colab's versions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient", reason="a GPU image has no Jupyter")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "notebooks" / "klts.ipynb"
COLAB_PYTHON = os.environ.get("KLTS_COLAB_PYTHON")
KERNEL_IMPORTS = "import google.protobuf, matplotlib.pyplot, numpy, pandas"
# Fails if the install replaced a package that was imported before it, since that would need a restart.
NO_RESTART_CHECK = """
for name in ("jax", "numpy", "matplotlib", "pandas", "pyarrow", "platformdirs"):
    assert sys.modules[name].__version__ == importlib.metadata.version(name) == versions[name], name
"""


@pytest.mark.hub
@pytest.mark.skipif(not COLAB_PYTHON, reason="set KLTS_COLAB_PYTHON to a Python 3.13 interpreter")
def test_run_all_installs_an_upload_and_needs_no_restart(tmp_path, monkeypatch):
    python, content = tmp_path / "env/bin/python", tmp_path / "content"
    subprocess.run([COLAB_PYTHON, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "-r", Path(__file__).with_name("requirements.txt")], check=True
    )
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.make_archive(
        content / "klts-main", "zip", tmp_path, shutil.copytree(ROOT, tmp_path / "klts-main", ignore=ignored).name
    )
    kernel = tmp_path / "kernels/colab/kernel.json"
    kernel.parent.mkdir(parents=True)
    kernel.write_text(json.dumps({"argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("KLTS_MODEL", os.environ.get("KLTS_MODEL", "google/flan-t5-small"))
    for name in ("KLTS_SOURCE", "PYTHONPATH", "XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)

    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells = [
        nbformat.v4.new_code_cell(KERNEL_IMPORTS),
        *notebook.cells,
        nbformat.v4.new_code_cell(NO_RESTART_CHECK),
    ]
    nbclient.NotebookClient(notebook, kernel_name="colab", resources={"metadata": {"path": str(content)}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output["text/html"] for output in outputs if "text/html" in output]
    assert [("<th>baseline" in page, "<th>guided" in page) for page in pages] == [(1, 1), (0, 1), (1, 0), (0, 1)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("https://example.org/a/klts.git", "git+https://example.org/a/klts.git"),
        ("git+ssh://git@example.org/klts", "git+ssh://git@example.org/klts"),
        ("https://example.org/klts.zip", "https://example.org/klts.zip"),
        ("klts-1-py3-none-any.whl", "{}/klts-1-py3-none-any.whl"),
    ],
)
def test_the_install_cell_gives_pip_each_kind_of_source(source, expected, tmp_path, monkeypatch):
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KLTS_SOURCE", source)
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: commands.append(command) or subprocess.CompletedProcess(command, 0)
    )
    Path("klts-1-py3-none-any.whl").touch()
    exec(nbformat.read(NOTEBOOK, 4).cells[1].source, {})
    assert [(command[0], command[-1]) for command in commands] == [(sys.executable, expected.format(tmp_path))]
