"""A job under each framework is killed, and resumes on another number of ranks."""

import sys
from pathlib import Path

import accelerate  # noqa: F401
import lightning.pytorch  # noqa: F401
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer  # noqa: F401

import ema_sidecar as es
import sharded_runs
from forked_ranks import be_killed
from no_gpu import frameworks_on_the_host
from sharded_runs import SAVED_STEP, SCHEDULE, Job, close
from training import assert_same_bits


def _folder_of(here, cell):
    folder = here.folder.with_name("-".join(cell))
    folder.mkdir(exist_ok=True)
    return folder


@frameworks_on_the_host()
def _run(here, cell, has_average, steps, **more):
    framework, sharding, kind = cell
    options = {"name": "-".join([here.job, *cell]), "schedule": SCHEDULE} if has_average else None
    job = Job(sharding, kind == "full", _folder_of(here, cell), options, steps, **more)
    return job, getattr(sharded_runs, f"under_{framework}")(job)


def without_an_average(here, *cell):
    def save(job):
        torch.save(job.weights, job.folder / f"weights-{here.rank}")
        be_killed()

    _run(here, cell, False, SAVED_STEP + 1, at_last_step=save)
    raise AssertionError("the run has ended early")


def until_it_is_killed(here, *cell):
    def compare(job):
        assert_same_bits(job.weights, torch.load(job.folder / f"weights-{here.rank}"))
        assert job.evaluations > 0
        be_killed()

    _run(here, cell, True, SAVED_STEP + 1, at_last_step=compare)
    raise AssertionError("the run has ended early")


def _make_universal(checkpoint):
    """In the place of DeepSpeed's own files."""
    (tag,) = (one.parent for one in checkpoint.glob("*/*rank_0_mp_rank_00_optim_states.pt"))
    arguments = ["--input_folder", tag, "--output_folder", f"{tag}_universal"]
    arguments += ["--num_extract_workers", 1, "--num_merge_workers", 1, "--inject_missing_state"]
    sys.argv[1:] = map(str, arguments)
    ds_to_universal.main(ds_to_universal.parse_arguments())
    tag.rename(f"{tag}_old")
    Path(f"{tag}_universal").rename(tag)
    (checkpoint / "latest_universal").write_text(tag.name)


def resumed(here, *cell):
    """From a checkpoint that has been moved, under the name that the daemon still has."""
    folder = _folder_of(here, cell)
    if here.rank == 0:
        (checkpoint,) = (*folder.glob("saved*"), *folder.glob("checkpoint-*"))
        checkpoint.rename(folder / "moved")
        if cell[1].startswith("zero"):
            _make_universal(folder / "moved")
    dist.barrier()

    def read(job):
        if tracker := getattr(job.ema, "tracker", job.ema):
            tracker.snapshot().save(folder / "average.safetensors")
            close(load_file(folder / "average.safetensors"), job.oracle.values)

    job, model = _run(here, cell, True, SAVED_STEP + 2, resume=folder / "moved", at_last_step=read)
    assert (job.oracle.step, job.evaluations > 0) == (SAVED_STEP + 2, True)
    snapshot = es.Client(here.addresses).snapshot(job.options["name"], min_step=job.oracle.step)
    close(snapshot.state_dict(), job.oracle.values)
    job.check_export(model)
