"""The aarch64 build of scripts/test-arm under qemu-user, which has this machine's memory order."""

import os
import re
import subprocess

import pytest
import torch

import pages
from harness import ROOT
from oracle import Oracle
from training import Training, is_lent

WORK = ROOT / "build" / "arm"
BIN = WORK / "build" / "bin"
SVE2 = "max,pauth-impdef=on,sve-max-vq="
# Each with the best instruction set that the kernel must choose there.
CPUS = {"neoverse-n1": "NEON", "a64fx": "SVE", f"{SVE2}1": "SVE2_128", f"{SVE2}2": "SVE_256"}
PAGES = [4096, 65536]


def emulated(program, cpu="neoverse-n1", page=4096):
    variables = "-U", "_EMA_SIDECAR_LIBTORCH", "-E", f"LD_PRELOAD={BIN}/libwhole_pages.so"
    return ["qemu-aarch64", "-L", WORK / "root", "-cpu", cpu, "-p", str(page), *variables, program]


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


@pytest.fixture
def arm_daemon(new_daemon):
    def make(*flags, cpu="neoverse-n1", page=4096, **options):
        daemon = new_daemon(*flags, **options)
        daemon.command = emulated(BIN / "emad", cpu, page)
        return daemon

    return make


@pytest.mark.parametrize(("cpu", "best"), CPUS.items())
def test_the_kernel_is_right_on_every_instruction_set(cpu, best):
    output = output_of(*emulated(BIN / "core_test", cpu), "--gtest_filter=All/Kernel.*")
    assert {best, "NEON"} <= set(re.findall(r"OK \] All/Kernel\.\w+/(\w+)", output))


@pytest.mark.parametrize("page", PAGES)
def test_the_rest_of_the_core(page):
    output = output_of(*emulated(BIN / "core_test", page=page), "--gtest_filter=-All/Kernel.*")
    assert "OK ] HostBuffer." in output


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.parametrize("cpu", ["neoverse-n1", f"{SVE2}1"])
@pytest.mark.parametrize("transport", ["shm", "stream", "delta"])
def test_an_x86_trainer_gets_the_right_average(transport, cpu, page, arm_daemon, track):
    address = None if transport == "shm" else "127.0.0.1:0"
    daemon = arm_daemon("--no-checkpoints", cpu=cpu, page=page, address=address).start()
    assert f"kernel={CPUS[cpu]} " in daemon.log
    training = Training()
    oracle = Oracle(training.model)
    options = {"optimizer": training.optimizer, "address": daemon.address, "transport": transport}
    tracker = track(training.model, **options)
    training.run(20, tracker, oracle)
    assert is_lent(training.model[0].weight) or transport != "shm"
    oracle.check(tracker.snapshot())
    cast = daemon.client.snapshot(tracker.name, dtype=torch.bfloat16).state_dict()["0.weight"]
    assert torch.equal(cast, tracker.snapshot().state_dict()["0.weight"].bfloat16())


def test_a_checkpoint_crosses_both_ways(arm_daemon, new_daemon, track):
    training = Training()
    oracle = Oracle(training.model)
    daemons = new_daemon(), arm_daemon(page=65536), new_daemon()
    for daemon in daemons:
        daemon.state = daemons[0].state
        with track(training.model, address=daemon.start().address, if_exists="resume") as tracker:
            training.step()
            oracle.update()
            tracker.push(oracle.step)
            oracle.check(tracker.snapshot())
        daemon.process.terminate()
        assert daemon.process.wait() == 0


@pytest.mark.parametrize("page", PAGES)
def test_the_readmes_example_runs_with_everything_on_arm(page, arm_daemon):
    daemon = arm_daemon("--no-checkpoints", page=page).start()
    variables = os.environ | {
        "PYTHONPATH": f"{WORK}/site:{WORK}/build/python",
        "EMA_SIDECAR_ADDRESS": daemon.address,
        "OMP_NUM_THREADS": "1",
    }
    python = emulated(WORK / "root" / "usr" / "bin" / "python3", page=page)
    code = f"{pages.python('README.md')[0].code}\nimport platform; print(platform.machine())"
    assert output_of(*python, "-c", code, env=variables) == "100\naarch64\n"
    assert "lend" in output_of(*emulated(BIN / "emactl", page=page), "stats", env=variables)
