"""The wheel, as an unprivileged user on a root that has little more than glibc 2.28 and Python."""

import itertools
import os
import shutil
import struct
import zipfile

import pytest

import pages
from pages import ROOT

USER = 2000
README = pages.python("README.md")[0].code
# The oldest and the newest, each with the torch that a user there has.
TORCH = {"3.10": "torch==2.4.1", "3.15": "torch"}
assert pages.code("README.md", "scripts/wheel") == pages.code(
    "docs/guides/install.md", "scripts/wheel"
)


def documented(version):
    """The commands that build and install."""
    commands = pages.code("docs/guides/install.md", "scripts/wheel").replace("3.11", version)
    return commands.replace("cp311", f"cp{version.replace('.', '')}").splitlines()


@pytest.fixture(scope="module", params=TORCH)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def wheel(podman, version):
    build, install = documented(version)
    pattern = install.split()[-1]
    for old in ROOT.glob(pattern):
        old.unlink()
    podman.host("bash", "-c", build, cwd=ROOT)
    [wheel] = ROOT.glob(pattern)
    return wheel


@pytest.fixture(scope="module")
def root(podman, authorities, version):
    """The C and C++ libraries are as old as RHEL 8's."""
    root = podman.work / f"glibc-2.28-python{version}"
    if (root / "bin" / "sh").exists():
        return root
    shutil.rmtree(root, ignore_errors=True)
    old, python = podman.work / "old-libraries", root / "opt" / "python"
    create = "micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"
    podman.host(*create, "-p", old, "sysroot_linux-64=2.28", "libstdcxx-ng=8", "libgcc-ng=8")
    podman.host(*create, "--always-copy", "-p", python, f"python={version}", "pip")
    shutil.copytree(old / "x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    for name in ("libstdc++.so", "libgcc_s.so", "libgomp.so"):
        for newer in python.glob(f"lib/{name}*"):
            newer.unlink()
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy(old / "lib" / name, root / "lib64")
    shutil.rmtree(old)

    for folder in ("bin", "etc", "home"):
        (root / folder).mkdir()
    shutil.copy(authorities, root / "etc" / "authorities.pem")
    (root / "etc" / "passwd").write_text(f"user:x:{USER}:{USER}::/home:/bin/sh\n")
    shutil.copy(shutil.which("busybox"), root / "bin")
    podman.host("chroot", root, "/bin/busybox", "--install", "-s", "/bin")
    return root


@pytest.fixture(scope="module")
def shell(podman, root, wheel, version):
    """In a virtual environment that had its torch before the wheel came."""
    home = podman.work / f"home-{version}"
    home.mkdir(exist_ok=True)
    os.chown(home, USER, USER)

    def shell(commands, **options):
        flags = (
            *(f"--user={USER}:{USER}", "--cap-drop=all", "--read-only", "--tmpfs=/tmp"),
            *("--env=PATH=/home/venv/bin:/bin", "--env=PIP_CERT=/etc/authorities.pem"),
            *("--env=HOME=/home", "--env=TMPDIR=/home/tmp", "--env=PIP_NO_CACHE_DIR=1"),
            *(f"--volume={home}:/home", f"--volume={wheel.parent}:/home/dist:ro"),
            f"--volume={ROOT}/tests/packaging:/home/checks:ro",
        )
        commands = f"cd; rm -rf .local tmp; mkdir tmp\n{commands}"
        options.setdefault("input", "")
        return podman.run(*flags, "--rootfs", root, "sh", "-ec", commands, **options)

    shell(
        f"""test -e venv || /opt/python/bin/python -m venv venv
        pip install --no-compile --upgrade {TORCH[version]} grpcio tensorboard
        pip uninstall --yes ema-sidecar
        before=$(pip freeze | grep ^torch==)
        {documented(version)[1]}
        test "$before" = "$(pip freeze | grep ^torch==)" """,
        network="host",
    )
    return shell


def test_it_holds_the_licences_of_what_it_bundles_and_none_of_torchs_libraries(wheel):
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    for library in ("grpc", "protobuf", "stdc++"):
        assert f"ema_sidecar.libs/lib{library}-" in names
        assert f"licenses/bundled/lib{library.replace('++', 'xx')}/" in names
    assert not any(f"lib{library}" in names for library in ("torch", "c10", "cuda"))


def test_its_kernels_are_in_a_form_that_driver_525_reads(wheel):
    """That takes machine code of CUDA 12, with no compression. It cannot compile newer PTX."""
    daemon = zipfile.ZipFile(wheel).read("ema_sidecar/bin/libemad.so")
    start = daemon.index(bytes.fromhex("50ed55ba01001000"))
    (size,) = struct.unpack_from("<Q", daemon, start + 8)
    at, compiled = start + 16, {}
    while at < start + 16 + size:
        kind, header, payload, architecture = struct.unpack_from("<H2xIQ12xI", daemon, at)
        if kind == 2:
            compiled[architecture] = daemon[at + header : at + header + payload]
        at += header + payload
    assert compiled.keys() == {70, 75, 80, 86, 89, 90, 100, 120}
    assert all(code.startswith(b"\x7fELF") for code in compiled.values())
    # CUDA 13 writes version 8 of the ELF ABI for every GPU, and CUDA 12 only for Blackwell.
    assert {code[8] for architecture, code in compiled.items() if architecture < 100} == {7}


def test_the_readmes_example_runs_and_starts_the_daemon(shell):
    output = shell("python; emactl pull net -o net.safetensors; emactl stats", input=README)
    assert "100" in output.splitlines()
    assert "lend" in output
    assert output.count("started emad") == 1  # A tracker would also get past a daemon that crashes.


def test_the_system_is_old_and_the_user_is_not_root(shell):
    code = """import os, torch, ema_sidecar
print("torch", torch.__version__, os.getuid(), os.confstr("CS_GNU_LIBC_VERSION"))
print(open("/proc/self/maps").read())"""
    output = shell("python", input=code)
    print(output.splitlines()[0])
    assert f" {USER} glibc 2.28\n" in output
    assert " /lib64/libstdc++.so.6\n" in output


def test_everything_answers_with_the_wheels_version(shell, wheel):
    output = shell("emad --version; emactl --version; python -m ema_sidecar --version")
    version = wheel.name.split("-")[1]
    assert output.splitlines() == [
        f"{name} {version}" for name in ("emad", "emactl", "ema_sidecar")
    ]


def test_the_examples_in_help_can_be_pasted(shell):
    """The wheel has a newer CLI11 than the tests do."""
    output = shell("emad --help; emactl pull --help")
    assert "\n  emad --device cuda:1 --checkpoint-seconds 2m   # " in output
    assert " --sigma-rel 0.15 --step 80000\n  emactl pull " in output


def test_the_daemon_finds_a_torch_in_another_site_folder(shell, wheel):
    commands = f"""pip install --quiet --no-deps --target tmp/site dist/{wheel.name}
        export PYTHONPATH=/home/tmp/site
        python
        grep -h -m1 /home/tmp/site/ema_sidecar/bin/emad /proc/[0-9]*/maps || true
        tmp/site/bin/emad --version"""
    output = shell(commands, input=README)
    assert "100" in output.splitlines()
    assert "/home/tmp/site/ema_sidecar/bin/emad\n" in output


def test_the_extension_imports_in_every_order(shell):
    # tensorboard brings only Protobuf, so it goes first or last.
    orders = [*itertools.permutations(["extension", "grpc", "torch"])]
    orders = [(*order, "tensorboard") for order in orders] + [("tensorboard", *orders[0])]
    output = shell("\n".join(f"python checks/import_in_order.py {' '.join(o)}" for o in orders))
    assert (output.count("all work\n"), output.count("started emad")) == (len(orders), 1)
