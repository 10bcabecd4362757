"""The commands for SLURM, with the README's example as train.py."""

import os

import pytest

import pages

README = pages.python("README.md")[0].code
# One node, which is a container with no network. It has no cgroups to give.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 State=UNKNOWN
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(README)
    os.chown(tmp_path, 1000, 1000)
    return tmp_path


@pytest.fixture
def sbatch(podman, image, folder):
    """Gives a function that runs a batch script as user 1000, and returns its output."""
    install = (
        "apt-get update && apt-get install -y --no-install-recommends iproute2 slurm-wlm munge"
    )
    cluster = podman.extend(image, "slurm", install)
    (folder / "slurm.conf").write_text(SLURM_CONF)
    commands = """
        unset EMA_SIDECAR_ADDRESS EMA_SIDECAR_STATE_DIR
        ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, SLURM resolves no name.
        cp slurm.conf /etc/slurm/
        echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
        service munge start; slurmctld; slurmd
        HOME=/job setpriv --reuid=1000 --regid=1000 --clear-groups \
            timeout 300 sbatch --wait --output=output job.sh && ended=0 || ended=$?
        echo "exit status $ended" >>output
    """

    def run(script, status=0):
        (folder / "job.sh").write_text(script)
        flags = "--init", "--cap-add=NET_ADMIN", "--hostname=localhost"
        flags += f"--volume={folder}:/job", "--workdir=/job"
        podman.run(*flags, cluster, "sh", "-ec", commands, input="")
        output = (folder / "output").read_text()
        assert output.endswith(f"exit status {status}\n"), output
        return output

    return run


def test_under_slurm_a_script_starts_a_daemon_for_its_job(sbatch, folder):
    assert "100" in sbatch("#!/bin/sh\nsrun python train.py\n").splitlines()
    assert [*folder.glob(".local/state/ema-sidecar/**/emad.log")]


def test_under_slurm_a_daemon_in_the_batch_script_outlasts_the_step(sbatch, folder):
    assert "100" in sbatch(pages.code("docs/guides/slurm.md", "#SBATCH")).splitlines()
    assert (folder / "net.safetensors").exists()
    assert [*folder.glob("ema-state/1/**/*.safetensors")]


def test_under_slurm_a_failed_training_fails_the_job_and_keeps_its_average(sbatch, folder):
    (folder / "train.py").write_text(README + "\nraise SystemExit(7)\n")
    sbatch(pages.code("docs/guides/slurm.md", "#SBATCH"), status=7)
    assert not (folder / "net.safetensors").exists()
    assert [*folder.glob("ema-state/1/**/*.safetensors")]
