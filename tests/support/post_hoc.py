"""Post-hoc averages in plain float64, straight from the definitions."""

import torch

from oracle import gamma_of


def shares(sigma_rel, step):
    """Of each of the steps up to `step`, in a power-function average."""
    return (torch.arange(step + 1, dtype=torch.float64) / step).pow(gamma_of(sigma_rel) + 1).diff()


def average(history, sigma_rel, step):
    """`history[n - 1]` holds the weights of step n."""
    return torch.tensordot(shares(sigma_rel, step), torch.stack(history[:step]).double(), 1)


def _product(first, second):
    (early, a), (late, b) = sorted([first, second])
    return (a + 1) * (b + 1) * (early / late) ** b / ((a + b + 1) * late)


def mix(steps, tracked, sigma_rel):
    """For an average at the last step: the weight of each (step, width), and the error."""
    sources = [(step, width) for step in steps for width in tracked]
    gammas = {width: gamma_of(width) for width in tracked}
    profiles = [(step, gammas[width]) for step, width in sources]
    target = steps[-1], gamma_of(sigma_rel)
    among = torch.tensor(
        [[_product(p, q) for q in profiles] for p in profiles], dtype=torch.float64
    )
    towards = torch.tensor([_product(p, target) for p in profiles], dtype=torch.float64)
    weights = torch.linalg.solve(among, towards)
    weights /= weights.sum()
    square = weights @ among @ weights - 2 * weights @ towards
    error = (square / _product(target, target) + 1).clamp(min=0).sqrt().item()
    return dict(zip(sources, weights.tolist(), strict=True)), error


def synthesis(history, steps, tracked, sigma_rel):
    weights, _ = mix(steps, tracked, sigma_rel)
    return sum(weight * average(history, width, step) for (step, width), weight in weights.items())


class Walk:
    """Weights that wander, the same in every run of one seed."""

    def __init__(self, size=300, seed=0):
        self.tensors = {"w": torch.zeros(size), "count": torch.tensor(0)}
        self.history = []
        self.random = torch.Generator().manual_seed(seed)

    def run(self, tracker, steps):
        weights = self.tensors["w"]
        for _ in range(steps):
            weights += 0.1 * torch.randn(weights.shape, generator=self.random)
            self.history.append(weights.clone())
            self.tensors["count"].fill_(len(self.history))
            tracker.push(len(self.history))
        tracker.wait()

    def rewind(self, step):
        del self.history[step:]
        self.tensors["w"].copy_(self.history[-1])

    def check(self, snapshot, steps, tracked=(0.05, 0.1), tolerance=2e-5):
        assert snapshot.step == steps[-1]
        state = snapshot.state_dict()
        expected = synthesis(self.history, list(steps), tracked, snapshot.sigma_rel)
        torch.testing.assert_close(state["w"].double(), expected, rtol=0, atol=tolerance)
        assert state["count"] == snapshot.step
