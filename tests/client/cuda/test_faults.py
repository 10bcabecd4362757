"""What only the double can stage: several GPUs, refusals, sticky errors, and who holds memory."""

import gc
import logging
import os
import signal

import pytest
import torch

import ema_sidecar as es
from gpus import BLOCK, Weights, stalled_in, violations
from harness import SUPPORT, wait_until
from oracle import Oracle


def lend(track, daemon, weights, **options):
    options = {"shadow_device": "cuda:0", "optimizer": "manual", **options}
    tracker = track(weights.tensors, address=daemon.address, **options)
    oracle = Oracle(weights.values)
    weights.run(5, tracker, oracle)
    oracle.check(tracker.snapshot())
    return tracker, oracle


def test_the_double_notices_a_free_while_imported(double, track):
    weights = Weights(double, alone=True)
    tracker, _ = lend(track, double.daemon, weights)
    block = double.blocks.pop(weights.tensors["big"].data_ptr())
    block.free()
    assert "freed while another process had it imported" in violations(double.folder)
    tracker.close()


def test_a_host_shadow_takes_no_context_in_the_daemon_and_no_gpu_memory(
    double, double_daemon, track
):
    daemon = double_daemon()
    lend(track, daemon, Weights(double), shadow_device="cpu")
    assert not (daemon.folder / "context").exists()
    assert "libcuda_double" not in daemon.mappings
    assert double.allocated() == 0


def test_lending_stages_no_large_tensor_and_takes_two_launches_a_step(double, double_daemon, track):
    daemon = double_daemon("--device", "cuda")
    base = daemon.allocated()
    weights = Weights(double, {str(i): torch.zeros(500_000 if i < 4 else 10) for i in range(30)})
    schedules = {"default": es.Constant(0.9), "other": es.Uniform()}
    tracker, _ = lend(track, daemon, weights, shadow_device=None, schedule=schedules)
    launches = (daemon.folder / "launches").stat().st_size
    imports = daemon.imports()
    weights.run(3, tracker)
    tracker.wait()
    assert (daemon.folder / "launches").stat().st_size == launches + 3 * 2
    assert double.allocated() <= 2 * BLOCK
    assert imports <= daemon.imports() <= imports + 1

    held = daemon.client.stats(tracker.name).bytes_held
    with daemon.client.snapshot(tracker.name, dtype=torch.bfloat16):
        assert daemon.allocated() - base == pytest.approx(held, abs=8192)
    assert held == pytest.approx(2 * 8_000_000, rel=0.001)
    assert f"device=cuda:0 gpu_uuid=GPU-00000000-0000-0000-0000-{'0' * 12}" in daemon.log
    assert f"device_bytes={held}" in daemon.log

    tracker.close()
    assert (daemon.imports(), double.allocated()) == (0, 0)
    daemon.client.delete(tracker.name)
    wait_until(lambda: daemon.allocated() == base)


def test_gpus_are_named_in_the_callers_numbering(double, double_daemon, track):
    daemon = double_daemon(gpus="10")
    weights = Weights(double)
    weights.values["other"] = torch.zeros(6000)
    weights.tensors["other"] = double.empty(weights.values["other"], gpu=1)
    weights.step()
    tracker, _ = lend(track, daemon, weights, shadow_device="cuda:1")
    stats = daemon.client.stats(tracker.name)
    assert (stats.device, stats.transport) == ("cuda:0", "cuda-ipc")
    assert "gpu_uuid=GPU-11111111" in daemon.log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no-peers", "peer access is not supported"), ("fail-cuIpcOpenMemHandle_v2", "open an IPC")],
)
def test_a_failed_probe_falls_back_to_shm_with_its_reason(double, track, caplog, fault, cause):
    with double.fault(fault, double.daemon):
        tracker, _ = lend(track, double.daemon, Weights(double), shadow_device="cuda:1")
        with pytest.raises(es.InvalidArgument, match=f"cuda-ipc does not work.*{cause}"):
            track(Weights(double).tensors, name="x", shadow_device="cuda:1", transport="cuda-ipc")
    assert double.daemon.client.stats(tracker.name).transport == "shm"
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert all(words in warning for words in ("shm instead of cuda-ipc", cause, "pid: host"))


def test_over_tcp_it_falls_back_to_stream(double, double_daemon, track, caplog):
    daemon = double_daemon(address="127.0.0.1:0")
    tracker, _ = lend(track, daemon, Weights(double))
    assert daemon.client.stats(tracker.name).transport == "stream"
    assert "stream instead of cuda-ipc for cuda:0: the daemon is reached over TCP" in caplog.text
    assert "at a unix: address" in caplog.text


def test_a_refusal_after_the_probe_costs_one_step(double, track):
    weights = Weights(double)
    tracker = track(weights.tensors, shadow_device="cuda")
    oracle = Oracle(weights.values)
    with double.fault("fail-cuIpcOpenMemHandle_v2", double.daemon):
        with pytest.warns(es.AverageWarning, match="step 1 is left out.*through shm"):  # noqa: PT031
            tracker.push()
            tracker.wait()
        weights.run(2, tracker, oracle)
        oracle.check(tracker.snapshot())


def test_memory_that_cannot_be_exported_is_staged(double, track, caplog):
    weights = Weights(double, alone=True)
    double.call("ema_double_forbid_export", weights.tensors["big"].data_ptr())
    tracker, _ = lend(track, double.daemon, weights)
    stats = double.daemon.client.stats(tracker.name)
    assert (stats.transport, stats.capture) == ("cuda-ipc", "copy")
    assert 'copying tensor "big" instead of lending' in caplog.text
    assert "expandable_segments" in caplog.text


def test_with_no_room_to_stage_on_the_gpu_it_goes_through_the_host(double, track, caplog):
    weights = Weights(double)
    tracker = track(weights.tensors, shadow_device="cuda")
    oracle = Oracle(weights.values)
    with double.fault("free-bytes", content="0"):
        weights.run(3, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert "copying the weights through the host" in caplog.text


def test_memory_that_cannot_be_pinned_still_gives_the_average(double, track, caplog):
    with double.fault("fail-cuMemHostRegister_v2"):
        lend(track, double.daemon, Weights(double), shadow_device="cpu")
    assert caplog.text.count("each push waits for the GPU") == 1


def test_a_driver_that_is_older_than_the_kernels_is_named(double, double_daemon, track):
    daemon = double_daemon()
    with double.fault("cuda-11.8", daemon):
        with pytest.raises(es.Error, match=r"a driver for CUDA 1\d, and this one is for 11\.8"):
            track(Weights(double).tensors, address=daemon.address, shadow_device="cuda")
        lend(track, daemon, Weights(double), shadow_device="cpu")


def test_a_gpu_that_is_too_small_is_an_error_with_the_bytes(double, double_daemon, track):
    daemon = double_daemon("--device", "cuda")
    with (
        double.fault("free-bytes", daemon, str(daemon.allocated() + 1000)),
        pytest.raises(es.Error, match="needs 38428 bytes on cuda:0, and 1000 are free"),
    ):
        track(Weights(double).tensors, address=daemon.address)
    assert daemon.client.models() == []


def test_a_gpu_with_no_room_for_the_daemon_itself(double, double_daemon, track):
    daemon = double_daemon()
    words = (
        "itself needs 37748736 bytes there, and 1000 are free; the shadow needs 38428 bytes more"
    )
    with double.fault("free-bytes", daemon, "1000"), pytest.raises(es.Error, match=words):
        track(Weights(double).tensors, address=daemon.address, shadow_device="cuda")


def test_a_state_loads_on_a_gpu_with_no_room_for_a_second_shadow(double, double_daemon, track):
    daemon, weights = double_daemon(), Weights(double)
    tracker, oracle = lend(track, daemon, weights)
    state = tracker.state_dict()
    weights.run(2, tracker)
    with double.fault("free-bytes", daemon, "0"):
        tracker.load_state_dict(state)
        larger = {"w": torch.zeros(10_000)}
        with pytest.raises(es.Error, match="needs 40000 bytes on cuda:0, and 38428 are free"):
            track(larger, address=daemon.address, shadow_device="cuda", if_exists="replace")
        weights.run(2, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_a_mig_instance_is_named_by_its_uuid(double, track):
    uuid = f"MIG-11111111-1111-1111-1111-{'1' * 12}"
    tracker = track(Weights(double).tensors, shadow_device=uuid)
    assert double.daemon.client.stats(tracker.name).device == "cuda:1"


def test_a_lent_tensor_is_freed_only_after_the_daemon_has_let_go(double, track):
    weights = Weights(double, alone=True)
    tracker, oracle = lend(track, double.daemon, weights)
    old = weights.tensors["big"].data_ptr()
    weights.tensors["big"] = double.empty(weights.values["big"], alone=True)
    gc.collect()
    assert old in double.blocks
    weights.run(6, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert old not in double.blocks
    assert double.daemon.client.stats(tracker.name).capture == "lend"


def test_a_tensor_that_a_side_stream_reads_is_kept_until_the_fence(double, track):
    weights = Weights(double, alone=True)
    weights.tensors["big"] = torch.nn.Parameter(weights.tensors["big"])
    tracker, _ = lend(track, double.daemon, weights, shadow_device="cpu")
    old = weights.tensors["big"].data_ptr()
    weights.run(1, tracker)
    weights.tensors["big"].data = double.empty(weights.values["big"], alone=True)
    assert old in double.blocks
    with pytest.warns(es.AverageWarning, match="step 6 is left out"):
        tracker.fence()
    assert old not in double.blocks


def test_new_memory_at_a_lent_address_is_not_taken_for_the_old(double, track):
    weights = Weights(double, alone=True)
    tracker, oracle = lend(track, double.daemon, weights)
    double.call("ema_double_reallocate", weights.tensors["big"].data_ptr(), BLOCK)
    weights.run(6, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert double.daemon.client.stats(tracker.name).capture == "lend"


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_an_optimizer_step_in_a_cuda_graph_ends_the_lending(double, track, caplog, device):
    weights = Weights(double)
    tracker, oracle = lend(track, double.daemon, weights, shadow_device=device)
    weights.run(1, tracker, oracle)
    with double.capturing():
        tracker.fence()
        with pytest.raises(es.InvalidArgument, match="cannot be part of a CUDA graph"):
            tracker.push()
    for _ in range(3):
        weights.step()
        tracker.push()
        oracle.update()
    oracle.check(tracker.snapshot())
    assert "a CUDA graph will write to them with no fence" in caplog.text


def test_a_daemon_that_wakes_after_the_timeout_applies_nothing(double, double_daemon, track):
    daemon, weights = double_daemon(), Weights(double)
    tracker, oracle = lend(track, daemon, weights, timeout=0.5, on_error="continue")
    daemon.pause()
    with pytest.warns(es.AverageWarning, match="the average does not move"):
        weights.run(3, tracker)
    daemon.resume()
    with pytest.warns(es.AverageWarning, match="answers again.*its GPU had begun") as warned:
        wait_until(lambda: tracker.wait() or len(warned))
    oracle.check(tracker.snapshot())
    weights.run(2, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_memory_outlives_a_tracker_whose_daemon_is_hung(double, double_daemon, track):
    daemon = double_daemon()
    tracker, _ = lend(track, daemon, Weights(double), timeout=0.5)
    daemon.pause()
    with pytest.raises(es.Unavailable):
        tracker.close()
    assert double.allocated() > 0
    daemon.resume()
    wait_until(lambda: double.allocated() == 0)


def test_a_daemon_killed_in_mid_update_ends_the_fence(double, double_daemon, track):
    daemon, weights = double_daemon(), Weights(double)
    tracker, _ = lend(track, daemon, weights, timeout=2)
    with double.fault("stall", daemon):
        weights.run(1, tracker)
        stalled_in(daemon)
        daemon.kill()
    tracker.fence()
    with pytest.raises(es.Unavailable):
        tracker.push()


def test_a_trainer_killed_in_mid_update_is_unmapped_and_its_step_is_whole(
    double, double_daemon, script, name
):
    daemon = double_daemon("--device", "cuda")
    trainer = script(
        """
        import gpus
        from ema_sidecar._torch import _cuda
        double = gpus.Double(os.environ["EMA_DOUBLE_FOLDER"])
        _cuda.gpu_of, _cuda.current_stream = double.gpu_of, lambda _: 0
        weights = gpus.Weights(double)
        options = {"schedule": es.Constant(0), "optimizer": "manual"}
        tracker = es.Tracker(weights.tensors, name=NAME, **options)
        weights.run(5, tracker)
        tracker.wait()
        print("lending")
        input()
        for key in weights.values:
            weights.set(key, torch.tensor(6))
        tracker.push()
        input()
        """,
        EMA_SIDECAR_ADDRESS=daemon.address,
        PYTHONPATH=os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")]),
    )
    trainer.expect("lending")
    with double.fault("stall", daemon):
        trainer.proceed()
        stalled_in(daemon)
        assert daemon.imports(trainer.pid) > 0
        trainer.send_signal(signal.SIGKILL)
        wait_until(lambda: "trainer_lost" in daemon.log)
    wait_until(lambda: daemon.imports(trainer.pid) == 0)
    snapshot = daemon.client.snapshot(name)
    assert (snapshot.step, snapshot.run_state) == (6, "crashed")
    assert all((tensor == 6).all() for tensor in snapshot.state_dict().values())


@pytest.mark.parametrize("during", ["update", "snapshot"])
def test_a_sticky_error_serves_nothing_and_ends_the_daemon(double, double_daemon, track, during):
    daemon, weights = double_daemon(), Weights(double)
    tracker, oracle = lend(track, daemon, weights, timeout=3)
    daemon.client.checkpoint()
    weights.run(1, tracker)
    tracker.wait()
    beside = track({"w": torch.ones(1)}, name="on the host", address=daemon.address)
    beside.push()
    beside.wait()

    def work():
        if during == "update":
            weights.run(1, tracker)
            tracker.wait()
        else:
            daemon.client.snapshot(tracker.name, dtype=torch.bfloat16)

    with double.fault("illegal", daemon), pytest.raises(es.Unavailable):
        work()
    assert daemon.process.wait(60) == 4
    assert "event=gpu_failed" in daemon.log
    assert "illegal memory access" in daemon.log

    # Elsewhere, so that no trainer comes back to it.
    daemon.address += "2"
    assert daemon.start().client.stats(beside.name).step == 1
    oracle.check(daemon.client.snapshot(tracker.name))


def test_a_shadow_is_restored_to_its_gpu_or_else_to_the_host(double, double_daemon, track):
    daemon, weights = double_daemon(), Weights(double)
    tracker, oracle = lend(track, daemon, weights)
    training = daemon.allocated() - daemon.client.stats(tracker.name).tracks["default"].bytes
    tracker.close()
    wait_until(lambda: daemon.allocated() <= training)
    for gpus, device in (("01", "cuda:0"), ("1", "cpu")):
        daemon.kill()
        daemon.environment["EMA_DOUBLE_GPUS"] = gpus
        oracle.check(daemon.start().client.snapshot(tracker.name))
        options = {"address": daemon.address, "if_exists": "resume", "transport": "shm"}
        resumed = track(weights.tensors, **options)
        assert daemon.client.stats(tracker.name).device == device
        assert ("level=warning event=restoring_to_host" in daemon.log) == (device == "cpu")
        oracle.check(daemon.client.snapshot(tracker.name))
        resumed.close()
