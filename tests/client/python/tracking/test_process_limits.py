"""A trainer at a limit of its process is told which, and neither hangs nor dies."""

import os
from pathlib import Path

import pytest

import ema_sidecar as es

MIB = 1 << 20
# From the package's own build, since Python cannot load one that has sanitizers.
CGROUP_DOUBLE = Path(es.__file__).parents[2] / "bin" / "libcgroup_double.so"


def test_a_slot_that_the_cgroup_has_no_room_for_is_refused(script, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    job = tmp_path / "sys/fs/cgroup/job"
    job.mkdir(parents=True)
    (job / "memory.max").write_text(str(100 * MIB))
    (job / "memory.current").write_text(str(99 * MIB))
    trainer = script(
        """
        weights = {"w": torch.zeros(1 << 20)}
        options = {"name": NAME, "schedule": es.Constant(0.5)}
        with es.Tracker(weights, **options) as tracker:
            weights["w"] += 2
            try:
                tracker.push()
            except es.LimitReached as error:
                print(str(error).split("; ")[-1])
            input()
            tracker.push()
            print(tracker.step, tracker.snapshot().state_dict()["w"].mean().item())
        """,
        LD_PRELOAD=str(CGROUP_DOUBLE),
        CGROUP_DOUBLE_ROOT=str(tmp_path),
    )
    trainer.expect(f"the limit is {100 * MIB} (/sys/fs/cgroup/job/memory.max)")
    (job / "memory.stat").write_text(f"inactive_file {50 * MIB}\n")
    trainer.proceed()
    trainer.expect("1 1.0")
    trainer.succeed()


# Each try is a fork from before gRPC has started, with so much more than it uses.
TRIES = """
    import resource, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    kind, rooms = getattr(resource, os.environ["LIMIT"]), map(int, os.environ["ROOMS"].split())
    weights = {"w": torch.ones(1 << 20)}

    def used():
        pages = open("/proc/self/statm").read().split()
        return {
            resource.RLIMIT_AS: int(pages[0]) * resource.getpagesize(),
            resource.RLIMIT_DATA: int(pages[5]) * resource.getpagesize(),
            resource.RLIMIT_NOFILE: len(os.listdir("/proc/self/fd")),
        }.get(kind, 0)

    for room in rooms:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, room
            continue
        signal.alarm(60)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # As in a C++ program.
        resource.setrlimit(kind, (used() + room,) * 2)
        if kind == resource.RLIMIT_NPROC:
            os.setuid(2**30 + os.getpid())  # One with no other process, and that the limit binds.
        try:
            with es.Tracker(weights, name=f"{NAME}-{room}", schedule=es.Uniform()) as tracker:
                tracker.push()
                print("step", tracker.state_dict()["step"])
        except es.LimitReached as error:
            print(error)
        os._exit(0)
"""
SIZES = [0, *(int(1.3**power * MIB) for power in range(11, 31))]


@pytest.mark.parametrize(
    ("flag", "limit", "rooms"),
    [
        ("-v", "RLIMIT_AS", SIZES),
        ("-d", "RLIMIT_DATA", SIZES),
        ("-f", "RLIMIT_FSIZE", [0, MIB, 5 * MIB]),
        ("-n", "RLIMIT_NOFILE", range(0, 24, 2)),
        ("-u", "RLIMIT_NPROC", [*range(1, 20), 100]),
    ],
)
def test_however_little_is_left_it_works_or_names_the_limit(
    flag, limit, rooms, script, daemon, tcp_daemon
):
    if flag == "-u" and os.getuid() != 0:
        pytest.skip("only root can become a user with no other threads")
    address = (tcp_daemon if flag == "-u" else daemon).address
    tries = script(TRIES, LIMIT=limit, ROOMS=" ".join(map(str, rooms)), EMA_SIDECAR_ADDRESS=address)
    lines = tries.succeed()[0].splitlines()
    assert len(lines) == len(rooms)
    assert all(line == "step 1" or f"ulimit {flag} of python" in line for line in lines), lines
    assert (lines[0] != "step 1", lines[-1]) == (True, "step 1")
