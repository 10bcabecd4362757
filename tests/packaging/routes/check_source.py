"""pip from a git URL, and the C++ of the docs against an installed package."""

import os
import re

import pages
from pages import ROOT

# The Dockerfile runs the first line.
_, INSTALL = pages.code("docs/guides/install.md", "git+file").splitlines()


def test_pip_names_the_missing_packages_and_with_just_those_it_installs(
    podman, stage, compiler_cache, tmp_path
):
    """It takes the last commit, on a Debian that starts with no library of ours."""
    podman.host("git", "clone", "--no-local", ROOT, tmp_path / "checkout")
    tools = "apt-get update && apt-get install -y --no-install-recommends ccache g++ git"
    image = podman.extend(stage("torch"), "compiler", tools)
    mounts = f"--volume={tmp_path}/checkout:/checkout", compiler_cache

    def shell(image, commands, **options):
        words = *mounts, "--workdir=/checkout", image, "sh", "-ec", commands
        return podman.run(*words, network="host", **options)

    refusal = shell(image, INSTALL, status=None, input="")
    packages = re.search(r"apt-get install (.*)", refusal)[1]
    print("named:", packages)
    assert "libgrpc++-dev" in packages.split()

    image = podman.extend(image, "ready", f"apt-get install -y --no-install-recommends {packages}")
    # PyTorch's optimizers need a name for the user.
    as_user = "cd /tmp; HOME=/tmp USER=user setpriv --reuid=2000 --regid=2000 --clear-groups"
    commands = f"{INSTALL} </dev/null; {as_user} python; {as_user} emactl stats"
    output = shell(image, commands, input=pages.python("README.md")[0].code)
    assert "100" in output.splitlines()
    assert "lend" in output


def test_the_fragments_of_the_cpp_page_run_in_an_outside_project(podman, tmp_path):
    training = pages.code("docs/reference/cpp.md", "ema::Track(").replace(
        "...", "int i = 0; i < 9; ++i"
    )
    training = training.replace("loss.", "network->forward(torch::ones(8)).sum().")
    (tmp_path / "trainer.cc").write_text(f"""
        #include <torch/nn/modules/linear.h>
        #include <torch/optim/sgd.h>
        #include <iostream>
        #include "ema/torch.h"

        absl::Status Run() {{
          torch::nn::Linear network(8, 8), average(8, 8);
          torch::optim::SGD optimizer(network->parameters(), 0.1);
          {training}
          EMA_RETURN_IF_ERROR(snapshot.Save("ema.safetensors"));
          EMA_RETURN_IF_ERROR(client.Delete("net"));
          {pages.code("docs/reference/cpp.md", "client.Import")}
          {pages.code("docs/reference/cpp.md", "client.Hold")}
          EMA_ASSIGN_OR_RETURN(const ema::Snapshot again, client.GetSnapshot("net"));
          std::cout << snapshot.step() << " " << again.step() << " ";
          return absl::OkStatus();
        }}

        int main() {{ std::cout << Run() << "\\n"; }}
    """)
    head = "cmake_minimum_required(VERSION 3.25)\nproject(trainer CXX)\n"
    linking = pages.code("docs/reference/cpp.md", "ema_sidecar::torch")
    project = f"{head}add_executable(trainer trainer.cc)\n{linking}"
    (tmp_path / "CMakeLists.txt").write_text(project)
    options = {"env": os.environ | {"HOME": str(tmp_path)}}
    podman.host(
        "bash", "-c", pages.code("docs/reference/cpp.md", "cmake --install"), cwd=ROOT, **options
    )
    commands = """
        cmake -GNinja -S. -Bbuild -DCMAKE_PREFIX_PATH=$HOME/.local && cmake --build build
        export EMA_SIDECAR_ADDRESS=unix:$(mktemp -d)/emad.sock
        .local/bin/emad --no-checkpoints & trap "kill $!" EXIT
        build/trainer"""
    assert "9 50000 OK\n" in podman.host("sh", "-ec", commands, cwd=tmp_path, **options)

    # Generating the build shows that the checkout has the same targets.
    project = re.sub(r"find_package\(.*\)", f"add_subdirectory({ROOT} ema-sidecar)", project)
    (tmp_path / "CMakeLists.txt").write_text(project)
    podman.host("cmake", "-GNinja", "-S.", "-Bother", cwd=tmp_path)
