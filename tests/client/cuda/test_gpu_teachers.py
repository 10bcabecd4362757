"""A teacher on a GPU."""

import copy
import ctypes

import pytest
import torch

from gpus import Double, Weights, extent
from teachers import History, assert_holds
from training import Training


def on_host(gpu, tensors):
    """As the current stream will have left them."""
    if not isinstance(gpu, Double):
        return {name: tensor.cpu() for name, tensor in tensors.items()}
    copies = {}
    for name, tensor in tensors.items():
        flat = torch.zeros(extent(tensor), dtype=tensor.dtype)
        places = flat.data_ptr(), tensor.data_ptr()
        gpu.call("cuMemcpyDtoHAsync_v2", *places, flat.nbytes, gpu.stream)
        gpu.call("cuEventCreate", ctypes.byref(event := ctypes.c_void_p()), 1)
        gpu.call("cuEventRecord", event, gpu.stream)
        gpu.call("cuEventSynchronize", event)
        gpu.call("cuEventDestroy_v2", event)
        copies[name] = flat.as_strided(tensor.shape, tensor.stride())
    return copies


def student_and_teacher(gpu):
    like = {
        "big": torch.zeros(96, 100),
        "filter": torch.zeros(8, 6, 3, 3),
        "n": torch.zeros(2).long(),
    }
    narrow = {k: v.bfloat16() if v.is_floating_point() else v for k, v in like.items()}
    narrow["filter"] = narrow["filter"].contiguous(memory_format=torch.channels_last)
    return Weights(gpu, like), {name: gpu.empty(one) for name, one in narrow.items()}


@pytest.mark.parametrize(("every", "lag"), [(1, 0), (1, 1), (3, 1)])
@pytest.mark.parametrize("shadow_device", ["cpu", "cuda"])
def test_it_holds_the_average_of_the_promised_step(shadow_device, every, lag, gpu, track):
    weights, teacher = student_and_teacher(gpu)
    tracker = track(weights.tensors, shadow_device=shadow_device, optimizer="manual")
    history = History(weights.values)
    tracker.teach(teacher, every=every, lag=lag)
    for step in range(1, 9):
        weights.run(1, tracker, history)
        assert_holds(on_host(gpu, teacher), history.taught(step, every, lag))


def test_the_thread_does_not_wait_for_the_copy_and_the_next_cast_does(gpu, track):
    weights, teacher = student_and_teacher(gpu)
    host = {name: one.clone() for name, one in weights.values.items()}
    tracker, history = track(host), History(host)  # On the host, so no other event holds it back.
    tracker.teach(teacher)
    host["big"] += 1
    tracker.push()
    history.update()
    tracker.wait()
    host["big"] += 1
    with gpu.busy():
        tracker.push()
        assert tracker.step == 2
    assert_holds(on_host(gpu, teacher), history.versions[1])


def test_a_refresh_takes_no_gpu_memory_and_no_wait_of_the_thread(gpu, track):
    weights, teacher = student_and_teacher(gpu)
    tracker = track(weights.tensors, shadow_device="cpu", optimizer="manual")
    history = History(weights.values)
    weights.run(5, tracker, history)
    is_real = not isinstance(gpu, Double)
    in_use = torch.cuda.max_memory_allocated if is_real else gpu.allocated
    if is_real:
        torch.cuda.reset_peak_memory_stats()
    before = in_use()
    tracker.teach(teacher)
    weights.run(1, tracker, history)
    tracker.wait()
    with gpu.busy():
        weights.run(1, tracker, history)
    assert in_use() == before
    assert_holds(on_host(gpu, teacher), history.taught(7))


def test_a_network_is_taught_while_it_trains(card, track):
    training = Training()
    training.model.to(card.device)[3].requires_grad_(False)
    teacher = copy.deepcopy(training.model).requires_grad_(False).bfloat16()
    teacher[3].weight.zero_()
    tracker = track(training.model, shadow_device="cpu", optimizer=training.optimizer)
    history = History(training.model)
    tracker.teach(teacher)
    for step in range(1, 8):
        training.run(1, tracker, history)
        expected = {name: value.cpu() for name, value in history.taught(step).items()}
        assert_holds(teacher.state_dict(), expected)
