"""What can be checked of the install routes in seconds. scripts/test-packaging has the rest."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tomllib
import torch

import ema_sidecar as es
import pages
from harness import BIN, ROOT, emad

BUILD = ROOT / "build" / "release"


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_everything_has_the_version_that_the_wheel_gets():
    [source] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["dynamic-metadata"]
    version = re.search(source["regex"], (ROOT / source["input"]).read_text())["value"]
    assert es.__version__ == version
    assert output_of(BIN / "emad", "--version") == f"emad {version}\n"
    assert output_of(BIN / "emactl", "--version") == f"emactl {version}\n"
    assert output_of(sys.executable, "-m", "ema_sidecar", "--version") == f"ema_sidecar {version}\n"


def test_an_outside_project_links_the_installed_package(tmp_path, new_daemon):
    output_of("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    (tmp_path / "CMakeLists.txt").write_text(pages.code("docs/reference/cpp.md", "project(models"))
    # The other public headers must be whole too.
    source = '#include "ema/tracker.h"\n' + pages.code("docs/reference/cpp.md", "int main")
    (tmp_path / "models.cc").write_text(source)
    output_of("cmake", "-GNinja", "-S.", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)

    daemon = new_daemon("--no-checkpoints")
    daemon.command = ["env", "--unset=_EMA_SIDECAR_LIBTORCH", prefix / "bin" / "emad"]
    address = daemon.start().address
    weights = {"w": torch.ones(2)}
    with es.Tracker(weights, name="net", schedule=es.Constant(0.5), address=address) as tracker:
        tracker.push(step=7)
    environment = os.environ | {"EMA_SIDECAR_ADDRESS": address}
    assert output_of(tmp_path / "build" / "models", env=environment) == "net is at step 7\n"
    assert "net" in output_of(prefix / "bin" / "emactl", "list", env=environment)


def test_a_build_names_every_missing_system_package_at_once(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("spdlog", "CLI11")]
    result = subprocess.run(
        ["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, *hidden],
        env=os.environ | {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    named = set(re.search(r"apt-get install (.*)", result.stderr)[1].split())
    assert {"libspdlog-dev", "libcli11-dev", "libgrpc++-dev", "libhwy-dev"} <= named
    assert "libssl-dev" not in named
    assert named <= set((ROOT / "scripts" / "setup").read_text().split())


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_system_is_refused_in_one_sentence(platform, tmp_path):
    code = f"""import sys, sysconfig
from scikit_build_core.build import prepare_metadata_for_build_wheel, wheel
sysconfig.get_config_vars()
sys.platform = {platform!r}
prepare_metadata_for_build_wheel({str(tmp_path)!r})"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert "ema-sidecar runs only on Linux, so" in (result.stdout + result.stderr).splitlines()[-1]


def test_pip_neither_fetches_a_torch_to_build_nor_has_a_reason_to_replace_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "torch" not in " ".join(project["build-system"]["requires"])
    assert [one for one in project["project"]["dependencies"] if "torch" in one] == ["torch"]


def test_a_torch_that_is_too_old_is_refused_by_the_import(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.3.1+cu121'")
    command = sys.executable, "-c", "import ema_sidecar"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.endswith("needs torch 2.4 or later, and this is 2.3.1+cu121\n")


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("/absent/libtorch_cpu.so", "LibTorch cannot be loaded (/absent/"),
        ("libm.so.6", "has no aoti"),
    ],
)
def test_a_daemon_with_no_fitting_libtorch_says_so(library, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("_EMA_SIDECAR_LIBTORCH", library)
    assert emad("--help").returncode == 0
    for flags in ["--print-config"], ["--listen", "127.0.0.1:0", "--state-dir", tmp_path]:
        result = emad(*flags)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
        assert "torch 2.4 or later" in result.stderr


@pytest.fixture
def launch(tmp_path):
    """Runs a wheel's command in a site folder where each program is a shell."""
    (tmp_path / "ema_sidecar" / "bin").mkdir(parents=True)
    shutil.copy(ROOT / "client" / "python" / "_ema_sidecar_launch.py", tmp_path)

    def run(program):
        shutil.copy("/bin/sh", tmp_path / "ema_sidecar" / "bin" / program)
        code = f"import _ema_sidecar_launch as launch; launch.{program}()"
        command = (
            sys.executable,
            "-S",
            "-c",
            code,
            "-c",
            "echo $LD_LIBRARY_PATH $_EMA_SIDECAR_LIBTORCH",
        )
        variables = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": "/mine"}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("program", ["emad", "emactl"])
def test_a_launcher_finds_libtorch_without_importing_torch(program, launch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('imported')")
    assert launch(program).stdout == f"/mine {tmp_path}/torch/lib/libtorch_cpu.so\n"


def test_only_the_daemons_launcher_needs_torch(launch):
    assert launch("emactl").stdout == "/mine\n"
    assert "has no torch package" in launch("emad").stderr


def test_the_extension_imports_in_any_order_with_other_users_of_grpc_and_protobuf():
    """Each comes once before and once after each other. The wheel's check has all orders."""
    script = ROOT / "tests" / "packaging" / "import_in_order.py"
    order = ["extension", "grpc", "tensorboard", "torch"]
    for names in (order, order[::-1]):
        assert output_of(sys.executable, script, *names) == "all work\n"
