"""The decays that the originals' methods report."""

from torch import Tensor

from ema_sidecar._schedules import InversePower, Schedule


def ramp(n: int) -> float:
    return (1 + n) / (10 + n)


def inverse_power(k: int, inv_gamma: float, power: float) -> float:
    return float(1 - (1 + k / inv_gamma) ** -power)


def check_decay(decay: float) -> None:
    if not 0 <= decay <= 1:
        raise ValueError("Decay must be between 0 and 1")


class WarmUp:
    """The decay of ema-pytorch's ``EMA`` and ``EMAPytree``."""

    step: Tensor

    def _set_curve(
        self,
        beta: float,
        update_after_step: int,
        update_every: int,
        inv_gamma: float,
        power: float,
        min_value: float,
    ) -> None:
        self.beta = beta
        self.is_frozen = beta == 1
        self.update_after_step = update_after_step
        self.update_every = update_every
        self.inv_gamma = inv_gamma
        self.power = power
        self.min_value = min_value

    def get_current_decay(self) -> float:
        """Returns the decay of the present step."""
        k = int(self.step) - self.update_after_step - 1
        if k <= 0:
            return 0.0
        # The original divides tensors, so with no inv_gamma there is no warm-up.
        curve = inverse_power(k, self.inv_gamma, self.power) if self.inv_gamma else 1.0
        return min(max(curve, self.min_value), self.beta)

    def _schedule(self) -> Schedule:
        curve = self.beta, self.inv_gamma, self.power, min(self.min_value, self.beta)
        return InversePower(*curve, start=max(self.update_after_step, 0), every=self.update_every)
