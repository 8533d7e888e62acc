"""The variable and the check of the build, with stand-ins for PyTorch and CuPy. They need no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mila_compute

PACKAGE = Path(mila_compute.__file__).parent
SPY = "import mila_compute as m; m.use_in_pytorch = lambda: print('torch'); m.use_in_cupy = lambda: print('cupy'); "


@pytest.fixture
def site(tmp_path):
    """A folder of packages, with ours built for a nightly."""
    shutil.copytree(PACKAGE, tmp_path / "mila_compute", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(PACKAGE.with_suffix(".pth"), tmp_path)
    (tmp_path / "mila_compute/_torch-2.17.0.dev1-0123456789ab.so").touch()
    (tmp_path / "cupy.py").touch()
    set_torch(tmp_path, "0123456789abcdef")
    return tmp_path


def set_torch(site, commit, cuda="13.0"):
    version = f"__version__='2.17.0.dev1', git_version={commit!r}, cuda={cuda!r}"
    (site / "torch.py").write_text(f"import types; version = types.SimpleNamespace({version})")


def run(site, script, value=None):
    start = f"import site, sys; site.addsitedir({str(site)!r}); "
    variables = {name: text for name, text in os.environ.items() if name != "MILA_COMPUTE_ENABLE"}
    variables |= {} if value is None else {"MILA_COMPUTE_ENABLE": value}
    return subprocess.run([sys.executable, "-BISc", start + script], env=variables, capture_output=True, text=True)


def test_without_the_variable_nothing_is_loaded(site):
    assert run(site, "import torch, cupy; print('mila_compute' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize(("value", "switched"), [("1", "cupy\ntorch\n"), (" True", "cupy\ntorch\n"), ("0", "")])
def test_the_variable_switches_each_library_as_it_is_imported(site, value, switched):
    result = run(site, SPY + "assert 'torch' not in sys.modules; import cupy, torch, torch", value)
    assert (result.stdout, result.stderr) == (switched, "")


def test_a_value_that_is_neither_on_nor_off_is_refused(site):
    assert "MILA_COMPUTE_ENABLE must be 1 or 0, not 'maybe'" in run(site, "import torch", "maybe").stderr


def test_a_library_that_is_missing_stays_missing_beside_a_finder_of_the_old_kind(site):
    (site / "cupy.py").unlink()
    script = "sys.meta_path.append(types.SimpleNamespace(find_module=lambda *_: None)); import cupy"
    assert "ModuleNotFoundError" in run(site, "import types; " + script, "1").stderr


def test_a_pytorch_without_cuda_is_left_alone(site):
    set_torch(site, "another", cuda=None)
    result = run(site, SPY + "import torch", "1")
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ("import torch, mila_compute", None),
        ("import mila_compute as m; m.use_in_pytorch()", None),
        ("import torch", "1"),
    ],
)
def test_another_commit_of_the_same_nightly_is_refused(site, script, value):
    set_torch(site, "fedcba9876543210")
    message = "built for PyTorch 2.17.0.dev1-0123456789ab, and this is 2.17.0.dev1-fedcba987654"
    assert f"ImportError: mila_compute was {message}" in run(site, script, value).stderr


def test_the_build_that_matches_is_accepted(site):
    assert run(site, "import torch, mila_compute").stderr == ""
