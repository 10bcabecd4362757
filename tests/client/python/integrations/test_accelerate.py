import pytest
import torch
from accelerate import Accelerator

import ema_sidecar as es
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from oracle import Oracle
from training import assert_same_bits, copy_of, is_lent, network

SCHEDULE = es.Ramp(0.9)  # It depends on the step, so a wrong count shows.


class Loop:
    def __init__(self, name, *, accumulate=1, scaled=False, fused=None, **options):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
        if scaled:  # By itself, accelerate scales only on a GPU.
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
        model = network()
        model[1].bias.requires_grad = False
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        options = {"name": name, "schedule": SCHEDULE, "optimizer": self.optimizer, **options}
        self.ema = AcceleratedTracker(self.accelerator, self.model, **options)
        self.accelerator.register_for_checkpointing(self.ema)

    def backward(self, factor=1):
        self.accelerator.backward((self.model(torch.randn(8, 64)) - 1).square().mean() * factor)

    def step(self, factor=1):
        with self.accelerator.accumulate(self.model):
            self.backward(factor)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def run(self, batches, oracle=None, overflow_at=(), **push):
        for batch in range(batches):
            self.step(torch.inf if batch in overflow_at else 1)
            self.ema.push(**push)
            if oracle is not None:
                oracle.follow()


@pytest.mark.parametrize("fused", [False, True])
def test_only_real_steps_are_pushed(fused, name, follower, client):
    loop = Loop(name, accumulate=2, scaled=True, fused=fused)
    oracle = follower(loop.model, SCHEDULE)
    with loop.ema:
        loop.run(16, oracle, overflow_at={0, 11})
    assert oracle.step == 6
    oracle.check(client.snapshot(name))
    stats = client.stats(name)
    assert (stats.applied, stats.capture, stats.state) == (6, "lend", "finished")


def test_with_no_name_the_average_outlasts_its_model_in_the_daemon(follower, client):
    loop = Loop(None)
    oracle = follower(loop.model, SCHEDULE)
    with loop.ema:
        loop.run(3, oracle)
        name = loop.ema.tracker.name
        oracle.check(loop.ema.tracker.snapshot())
    assert name not in client.models()
    oracle.check_tensors(loop.ema.state_dict()["tracks"]["default"]["tensors"])


def test_the_samples_of_micro_batches_add_up(name):
    schedule = es.HalfLife(samples=100)
    loop = Loop(name, accumulate=3, schedule=schedule)
    oracle = Oracle(loop.model, schedule, batch=24)
    for _ in range(2):
        loop.run(3, samples=8)
        oracle.update()
    oracle.check(loop.ema.tracker.snapshot())


def test_the_forward_and_backward_pass_run_while_the_loan_is_open(name, follower, new_daemon):
    daemon = new_daemon().start()
    loop = Loop(name, address=daemon.address)
    oracle = follower(loop.model, SCHEDULE)
    loop.run(5, oracle)
    loop.step()
    loop.ema.tracker.wait()
    daemon.pause()
    loop.ema.push()
    oracle.follow()
    loop.backward()
    assert is_lent(loop.model[0].weight)
    daemon.resume()
    oracle.check(loop.ema.tracker.snapshot())
    assert daemon.client.stats(name).capture == "lend"


@pytest.mark.parametrize("same_objects", [False, True])
def test_a_resumed_run_equals_the_unbroken_one(same_objects, name, tmp_path):
    loop = Loop(name)
    loop.run(3)
    loop.accelerator.save_state(tmp_path)
    loop.run(5)
    weights, expected = copy_of(loop.model), loop.ema.tracker.snapshot()
    if same_objects:
        loop.run(1)  # Its loan is still open when the state is loaded.
    else:
        loop.ema.close()
        loop = Loop(name)
    loop.accelerator.load_state(tmp_path)
    loop.run(5)
    assert_same_bits(loop.model.state_dict(), weights)
    assert loop.ema.tracker.step == 8
    assert_same_bits(loop.ema.tracker.snapshot().state_dict(), expected.state_dict())


def test_a_checkpoint_from_an_outage_starts_the_average_again(name, follower, new_daemon, tmp_path):
    daemon = new_daemon().start()
    loop = Loop(name, address=daemon.address, on_error="continue", timeout=2)
    loop.run(2)
    daemon.kill()
    with pytest.warns(es.AverageWarning) as caught:  # noqa: PT031
        loop.accelerator.save_state(tmp_path)
        loop.ema.close()
    assert any("the average is not saved" in str(warning.message) for warning in caught)

    loop = Loop(name)
    with pytest.warns(es.AverageWarning, match="checkpoint has no average, so one starts"):
        loop.accelerator.load_state(tmp_path)
    oracle = follower(loop.model, SCHEDULE)
    loop.run(2, oracle)
    oracle.check(loop.ema.tracker.snapshot())


def test_the_average_outlasts_a_run_that_failed(name, follower, client):
    loop = Loop(name)
    oracle = follower(loop.model, SCHEDULE)
    loop.run(6, oracle)
    weights = copy_of(loop.model)
    with pytest.raises(ZeroDivisionError), loop.ema, loop.ema.use_average():
        1 / 0  # noqa: B018
    assert client.stats(name).state == "crashed"
    with loop.ema.use_average():
        oracle.check_tensors(loop.model.state_dict())
    assert_same_bits(loop.model.state_dict(), weights)
    with pytest.raises(es.NotFound, match='no track "slow"'), loop.ema.use_average("slow"):
        pass
    with pytest.raises(es.Error, match="closed"):
        loop.ema.push()


def test_a_step_from_the_average_is_not_pushed(name):
    loop = Loop(name)
    with loop.ema.use_average(), pytest.raises(es.Error, match="inside use_average"):
        loop.run(1)
    assert loop.ema.tracker.step == 0


def test_a_state_from_elsewhere_is_refused(name):
    with pytest.raises(es.InvalidArgument, match="did not come from"):
        Loop(name).ema.load_state_dict({"decay": 0.999, "shadow_params": []})
