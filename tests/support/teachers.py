"""What a teacher should hold, from float64 alone."""

import copy

import torch

from oracle import Oracle


def teacher_of(model, dtype=torch.float32):
    """Its values are not the model's, so a missing write shows."""
    teacher = copy.deepcopy(model).requires_grad_(False).to(dtype)
    for parameter in teacher.parameters():
        parameter.fill_(7)
    return teacher


def assert_holds(found, expected):
    """Each is the average rounded to its own dtype, give or take the shadow's own error."""
    for name, value in expected.items():
        own = found[name].detach().cpu()
        step = torch.finfo(own.dtype).eps / 2 if own.is_floating_point() else 0
        torch.testing.assert_close(
            own.to(value.dtype),
            value,
            rtol=step + 2e-6,
            atol=2e-6,
            msg=lambda text, name=name: f"{name}: {text}",
        )


class History(Oracle):
    """Keeps the average of every step that had an update."""

    def __init__(self, source, schedule=None):
        super().__init__(source, schedule)
        self.versions = {0: dict(self.values)}

    def update(self, step=None):
        super().update(step)
        self.versions[self.step] = dict(self.values)

    def taught(self, step, every=1, lag=1):
        wanted = max((step - lag) // every * every, 0)
        return self.versions[max(one for one in self.versions if one <= wanted)]
