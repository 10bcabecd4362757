"""Runs the scenarios of a torchrun job in forks of each rank.

The imports are then paid once, no framework's globals outlast a scenario, and a scenario can be
killed without torchrun ending the job.
"""

import datetime
import faulthandler
import functools
import gc
import os
import signal
import subprocess
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

import ema_sidecar as es
from drop_ins import PYTHONPATH

_LONGEST_SECONDS = 120


def torchrun(ranks, script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--standalone", "--local-addr=127.0.0.1", script, *arguments]
    environment = {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    environment["HF_HUB_OFFLINE"] = "1"
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr[-12000:]


def be_killed():
    """Once every rank has come this far."""
    dist.barrier()
    die()


def die():
    sys.stderr.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def in_forks(title, scenario, copies):
    """Raises unless it returns in each, or kills its process."""
    gc.freeze()  # Or each collection in a fork would copy all that was imported.
    children, _ = [], _host_the_store()
    for copy in range(copies):
        if (child := os.fork()) == 0:
            try:
                faulthandler.enable()
                faulthandler.dump_traceback_later(_LONGEST_SECONDS, exit=True)
                _join(title, copy, copies)
                scenario()
                be_killed()
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        children.append(child)
    statuses = {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children}
    assert statuses == {-signal.SIGKILL}, f"{title} has failed"


@functools.cache
def _host_the_store():
    """In torch 2.4, torchrun leaves that to the first rank."""
    if os.environ["RANK"] == "0" and os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True":
        place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(*place, is_master=True, wait_for_workers=False)
    return None


def _join(title, copy, copies):
    torch.set_num_threads(1)
    warnings.simplefilter("error", es.AverageWarning)
    rank, count = int(os.environ["RANK"]) * copies + copy, int(os.environ["WORLD_SIZE"]) * copies
    agents = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store, timeout = dist.PrefixStore(title, agents), datetime.timedelta(seconds=_LONGEST_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
