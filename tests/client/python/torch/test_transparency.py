"""Training is the same with and without the tracker."""

import copy
import io
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import ema_sidecar as es
from oracle import Oracle
from training import Training, assert_same_bits, copy_of, is_lent

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


class Labelled(torch.utils.data.Dataset):
    """Its workers read and even write their own copy of the model, as it was at the fork."""

    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 12

    def __getitem__(self, index):
        weight = self.model[0].weight.data
        weight.mul_(1.01)
        return weight[index : index + 8].clone()


def train_on_forked_workers(track):
    training = Training()
    tracker = track and track(training.model, optimizer=training.optimizer)
    loader = torch.utils.data.DataLoader(
        Labelled(training.model), batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(3):
        for batch in loader:
            training.optimizer.zero_grad()
            (training.model(batch) - torch.rand(8, 64)).square().mean().backward()
            training.optimizer.step()
            if tracker:
                tracker.push()
    assert is_lent(training.model[0].weight) == bool(tracker)
    return copy_of(training.model), torch.get_rng_state()


def test_training_with_forked_workers_is_the_same_bit_for_bit(track):
    plain, plain_random = train_on_forked_workers(None)
    tracked, tracked_random = train_on_forked_workers(track)
    assert_same_bits(tracked, plain)
    assert torch.equal(tracked_random, plain_random)


def test_lent_weights_save_and_copy_as_ordinary_ones_do(track):
    def saved(training):
        file = io.BytesIO()
        torch.save([training.model.state_dict(), training.optimizer.state_dict()], file)
        return file.getvalue(), safetensors.torch.save(training.model.state_dict())

    plain, tracked = Training(), Training()
    plain.run(8)
    tracked.run(8, track(tracked.model, optimizer=tracked.optimizer))
    assert is_lent(tracked.model[0].weight)
    assert saved(tracked) == saved(plain)
    model, _ = copy.deepcopy((tracked.model, tracked.optimizer))
    assert not is_lent(model[0].weight)
    assert_same_bits(model.state_dict(), plain.model.state_dict())


def test_a_forked_child_trains_its_own_copy_and_is_told_why_it_cannot_push(track, client):
    training = Training()
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer)
    training.run(8, tracker, oracle)
    before = copy_of(training.model)
    if (child := os.fork()) == 0:
        code = 1
        try:
            torch.set_num_threads(1)
            training.run(2)
            for use in (tracker.push, client.models, es.Client):
                with pytest.raises(es.Error, match=r'forked.*"spawn"'):
                    use()
            tracker.close()
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(training.model.state_dict(), before)
    training.run(2, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_the_extension_works_after_grpcio_was_imported():
    code = "import grpc, ema_sidecar as es; assert es.Client().health()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
