"""Stand-ins, in plain float64, for the three originals that the tests do not install."""

import torch


def blend(average, weights, decay):
    average.mul_(decay).add_(weights.detach().to(average.dtype), alpha=1 - decay)


def widened(tensor):
    tensor = tensor.detach()
    return tensor.double().clone() if tensor.is_floating_point() else tensor.clone()


class Fme:
    def __init__(self, model, decay, faster_decay_at_start=True):
        self.decay, self.ramps, self.count = decay, faster_decay_at_start, 0
        self.averages = {n: widened(p) for n, p in model.named_parameters() if p.requires_grad}

    def __call__(self, model):
        self.count += 1
        ramp = (1 + self.count) / (10 + self.count) if self.ramps else 1
        for name, average in self.averages.items():
            blend(average, model.get_parameter(name), min(self.decay, ramp))

    def get_state(self):
        return {
            "decay": torch.tensor(self.decay, dtype=torch.float32),
            "num_updates": torch.tensor(self.count, dtype=torch.int32),
            "faster_decay_at_start": self.ramps,
            "module_name_to_ema_name": {name: name.replace(".", "") for name in self.averages},
            "ema_params": {name.replace(".", ""): a.float() for name, a in self.averages.items()},
        }

    @classmethod
    def from_state(cls, state, model):
        ema = cls(model, state["decay"].item(), state["faster_decay_at_start"])
        ema.count = state["num_updates"].item()
        for name in ema.averages:
            assert state["module_name_to_ema_name"][name] == name.replace(".", "")
            ema.averages[name] = widened(state["ema_params"][name.replace(".", "")])
        return ema


class Dreambooth:
    def __init__(self, model, decay=0.9999):
        self.decay = decay
        self.averages = {key: widened(tensor) for key, tensor in model.state_dict().items()}

    @property
    def params(self):
        return {k: a.float() if a.is_floating_point() else a for k, a in self.averages.items()}

    def step(self, new_model):
        for key, tensor in new_model.state_dict().items():
            if "version" in key:
                continue
            if tensor.is_floating_point():
                blend(self.averages[key], tensor, self.decay)
            else:
                self.averages[key].copy_(tensor)

    def load(self, state_dict):
        self.averages.update({key: widened(tensor) for key, tensor in state_dict.items()})


class TextualInversion:
    def __init__(
        self,
        parameters,
        update_after_step=0,
        inv_gamma=1.0,
        power=2 / 3,
        min_value=0.0,
        max_value=0.9999,
    ):
        self.curve = update_after_step, inv_gamma, power, min_value, max_value
        self.averages = [widened(parameter) for parameter in parameters]
        self.decay, self.optimization_step = 0.0, 0

    def step(self, parameters):
        self.optimization_step += 1
        after, inv_gamma, power, least, most = self.curve
        k = max(0, self.optimization_step - after - 1)
        self.decay = 0.0 if k == 0 else sorted([least, 1 - (1 + k / inv_gamma) ** -power, most])[1]
        for average, parameter in zip(self.averages, parameters, strict=False):
            blend(average, parameter, self.decay if parameter.requires_grad else 0)

    def state_dict(self):
        return {
            "decay": self.decay,
            "optimization_step": self.optimization_step,
            "shadow_params": [average.float() for average in self.averages],
            "collected_params": None,
        }

    def load_state_dict(self, state):
        self.decay, self.optimization_step = state["decay"], state["optimization_step"]
        self.averages = [widened(tensor) for tensor in state["shadow_params"]]
