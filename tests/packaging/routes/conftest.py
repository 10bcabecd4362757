"""Podman with a store of its own, and images from a base that debootstrap makes."""

import json
import os
import shutil
import ssl
import subprocess
import time
from pathlib import Path

import pytest

import pages
from pages import ROOT

# Downloads and images are kept here between runs.
WORK = ROOT / "build" / "packaging"


def output_of(*command, status=0, **options):
    """Returns both outputs. A status of None stands for any failure."""
    words = [str(word) for word in command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(words, **pipes, **options)
    expected = result.returncode != 0 if status is None else result.returncode == status
    assert expected, f"{words} gave {result.returncode}:\n{result.stdout[-6000:]}"
    return result.stdout


class Podman:
    work = WORK
    host = staticmethod(output_of)

    def __call__(self, *words, **options):
        return output_of("podman", *words, **options)

    def run(self, *words, network="none", **options):
        return self("run", "--rm", "--interactive", f"--network={network}", *words, **options)

    def build(self, name, *words, **options):
        image = f"localhost/{name}"
        flags = "--format=docker", "--layers", "--network=host", "--pull=never"
        self("build", *flags, "--tag", image, *words, **options)
        return image

    def extend(self, image, name, commands):
        text = f"FROM {image}\nUSER root\nRUN {commands}\n"
        return self.build(name, "--file=-", WORK / "empty", input=text)

    def inspect(self, container):
        return json.loads(self("container", "inspect", container))[0]

    @staticmethod
    def wait_until(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.5)
        return value


@pytest.fixture(scope="session")
def podman():
    (WORK / "empty").mkdir(parents=True, exist_ok=True)
    settings = {
        "CONTAINERS_STORAGE_CONF": f"""
            [storage]
            driver = "overlay"
            graphroot = "{WORK}/images"
            runroot = "/run/ema-sidecar-packaging"
            """,
        # None of this needs systemd.
        "CONTAINERS_CONF": """
            [containers]
            default_ulimits = ["nofile=1024:4096", "nproc=4096:4096"]
            log_driver = "k8s-file"
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            runtime = "runc"
            """,
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable, text in settings.items():
            (WORK / variable.lower()).write_text(text)
            patch.setenv(variable, str(WORK / variable.lower()))
        patch.setenv("DISABLE_HC_SYSTEMD", "true")
        yield Podman()


@pytest.fixture(scope="session")
def authorities():
    """This machine's, so that pip works in a container wherever it works here."""
    return Path(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile)


@pytest.fixture(scope="session")
def base(podman, authorities):
    image, root = "localhost/base", WORK / "base"
    if not podman("images", "--quiet", image):
        shutil.rmtree(root, ignore_errors=True)
        output_of("debootstrap", "--variant=minbase", "bookworm", root)
        shutil.copy(authorities, root / "etc" / "authorities.pem")
        output_of("tar", "-cf", WORK / "base.tar", "--exclude=*.deb", "-C", root, ".")
        podman("import", "--change=ENV PIP_CERT=/etc/authorities.pem", WORK / "base.tar", image)
        shutil.rmtree(root)
        (WORK / "base.tar").unlink()
    return image


@pytest.fixture(scope="session")
def compiler_cache():
    """The option that shares this machine's with a container."""
    folder = output_of("ccache", "--get-config", "cache_dir").strip()
    return f"--volume={folder}:/root/.cache/ccache"


@pytest.fixture(scope="session")
def stage(podman, base, compiler_cache):
    """Builds a target of the project's Dockerfile."""
    file = ROOT / "docker" / "Dockerfile"
    flags = f"--build-arg=BASE={base}", f"--file={file}", f"--ignorefile={file}.dockerignore"
    flags += (compiler_cache,)
    return lambda target: podman.build(f"ema-sidecar:{target}", *flags, "--target", target, ROOT)


@pytest.fixture(scope="session")
def image(stage):
    """The docs' command, with a base that needs no registry."""
    words = pages.code("docs/guides/containers.md", "docker build").split()
    assert words[words.index("-f") + 1] == "docker/Dockerfile"
    image = stage(words[words.index("--target") + 1])
    assert image == f"localhost/{words[words.index('-t') + 1]}"
    return image
