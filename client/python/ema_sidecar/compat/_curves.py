"""The decays that the originals' methods report."""


def ramp(n: int) -> float:
    return (1 + n) / (10 + n)


def inverse_power(k: int, inv_gamma: float, power: float) -> float:
    return float(1 - (1 + k / inv_gamma) ** -power)


def check_decay(decay: float) -> None:
    if not 0 <= decay <= 1:
        raise ValueError("Decay must be between 0 and 1")
