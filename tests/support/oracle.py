"""The averages that the daemon should compute, in plain float64."""

import math

import torch

import ema_sidecar as es


def gamma_of(sigma_rel):
    """The largest root of the cubic that the definition of sigma_rel gives."""
    t = sigma_rel**-2
    companion = torch.tensor([[-7, t - 16, t - 12], [1, 0, 0], [0, 1, 0]], dtype=torch.float64)
    return torch.linalg.eigvals(companion).real.max().item()


def decay_at(schedule, step, batch=1):
    """The decay of one step, in a run whose every step has `batch` samples."""
    n = step - schedule.start
    if n <= 0:
        return 0.0
    match schedule:
        case es.Constant(decay, False):
            return decay
        case es.Constant(decay, True):
            return decay * (1 - decay ** (n - 1)) / (1 - decay**n)
        case es.Ramp(decay):
            return min(decay, (1 + n) / (10 + n))
        case es.InversePower(decay, inv_gamma, power, min_decay):
            curve = 1 - (1 + (n - 1) / inv_gamma) ** -power
            return 0.0 if n == 1 else min(decay, max(min_decay, curve))
        case es.HalfLife(steps, samples, rampup):
            size = 1 if steps else batch
            return 0.5 ** (size / min(steps or samples, (rampup or math.inf) * n * size))
        case es.ExponentialWarmup(decay, tau):
            return decay * (1 - math.exp(-n / tau))
        case es.Cosine(base, total):
            return 1 - (1 - base) * (1 + math.cos(math.pi * min(n - 1, total) / total)) / 2
        case es.Uniform():
            return 1 - 1 / n
        case es.PowerFunction(sigma_rel):
            return (1 - 1 / n) ** (gamma_of(sigma_rel) + 1)
    raise AssertionError(schedule)


def widen(tensor):
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def blends(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


class Oracle:
    """Follows a module or a mapping: floats are averaged, and all else is copied."""

    def __init__(self, source, schedule=None, batch=1):
        self.source, self.schedule, self.batch = source, schedule or es.Constant(0.9), batch
        self.step = 0
        self.values = {k: widen(v) if blends(v) else v.clone() for k, v in self.weights().items()}

    def weights(self):
        is_module = isinstance(self.source, torch.nn.Module)
        return self.source.state_dict() if is_module else self.source

    def update(self, step=None):
        step = self.step + 1 if step is None else step
        covered = range(self.step + 1, step + 1)
        decay = math.prod(decay_at(self.schedule, n, self.batch) for n in covered)
        self.step = step
        for name, tensor in self.weights().items():
            old = self.values[name]
            new = decay * old + (1 - decay) * widen(tensor) if blends(tensor) else tensor.clone()
            self.values[name] = new

    def check(self, snapshot, tolerance=2e-6):
        assert snapshot.step == self.step
        served = {k: widen(v) if blends(v) else v for k, v in snapshot.state_dict().items()}
        assert list(served) == list(self.values)
        expected = {name: value.cpu() for name, value in self.values.items()}
        torch.testing.assert_close(served, expected, rtol=tolerance, atol=tolerance)
