"""What the processes of a chaos run record, and the check of that against float64 arithmetic.

The weights of a step follow from its number. One tensor has a 1 at the step's own position and 0
elsewhere, so an average shows exactly which steps went into it.
"""

import json
import time

import torch

DECAY = 0.9995
# After this many steps, the first one's trace would be too small for float32.
MOST_STEPS = 120_000
# A failure is reported at the second push after the one that met it, at the latest.
PUSHES_UNDER_WAY = 3


def value_at(steps):
    return torch.sin(torch.as_tensor(steps, dtype=torch.float64) * 0.7).float()


def new_weights(large):
    sizes = {"witness": MOST_STEPS, "large": large, "small": 3}
    weights = {key: torch.zeros(size, requires_grad=True) for key, size in sizes.items()}
    return weights | {"count": torch.tensor(0)}


@torch.no_grad()
def set_weights(weights, step):
    weights["witness"].zero_()[step] = 1
    weights["large"].fill_(value_at(step))
    weights["small"].fill_(value_at(step))
    weights["count"].fill_(step)


def summary(snapshot):
    tensors = snapshot.state_dict()
    values = torch.cat([tensors["large"], tensors["small"]])
    return {
        "step": snapshot.step,
        "count": tensors["count"].item(),
        "missing": (tensors["witness"][1 : snapshot.step + 1].eq(0).nonzero()[:, 0] + 1).tolist(),
        "ahead": tensors["witness"][snapshot.step + 1 :].count_nonzero().item(),
        "values": [values.min().item(), values.max().item()],
    }


class History:
    """A file that any process appends whole lines to."""

    def __init__(self, path):
        self.path = path

    def add(self, event, **fields):
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps({"event": event, "at": time.time(), **fields}).encode() + b"\n")

    def read(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]


def expected(step, missing):
    applied = torch.ones(step + 1, dtype=torch.bool)
    applied[missing] = False
    steps = applied.nonzero()[:, 0].double()
    shares = (1 - DECAY ** steps.diff()) * DECAY ** (step - steps[1:])
    return (shares * value_at(steps[1:]).double()).sum().item()


def reported_gaps(events, *, local, timeout):
    """Returns the steps that may be missing, and what is wrong with the reports of them."""
    allowed, problems, outage_from = set(), [], None
    downtimes = [(e["since"], e["at"]) for e in events if e["event"] == "down"]
    for event in events:
        if event["event"] == "outage":
            outage_from = event["step"] - PUSHES_UNDER_WAY
            first, last = event["at"] - 3 * timeout, event["at"]
            if all(min(b, last) - max(a, first) < timeout / 2 for a, b in downtimes):
                problems.append(f"an outage while the daemon was there: {event}")
        elif event["event"] == "outage over":
            allowed.update(range(outage_from, event["step"] + 1))
        elif event["event"] == "restored":
            allowed.update(range(event["checkpoint"] + 1, event["lost"] + 1))
            if local:
                problems.append(f"a local trainer went back to a checkpoint: {event}")
    return allowed, problems


def check(events, *, local, timeout):
    """Returns every way in which a history breaks a promise."""
    allowed, problems = reported_gaps(events, local=local, timeout=timeout)
    applied = durable = 0
    for event in events:
        match event["event"]:
            case "snapshot":
                step, missing = event["step"], event["missing"]
                right = expected(step, missing)
                if lost := sorted(set(missing) - allowed):
                    problems.append(f"step {step} lacks steps that nobody reported: {lost[:9]}")
                if any(abs(value - right) > 1e-6 for value in event["values"]):
                    problems.append(f"step {step} has {event['values']}, and not {right}")
                if event["ahead"] or event["count"] != step:
                    problems.append(f"step {step} is mixed with another: {event}")
                # The trainer's own snapshots see every push, unless that was reported as lost.
                if unseen := set(range(step + 1, event.get("pushed", 0) + 1)) - allowed:
                    problems.append(f"the trainer's snapshot lacks steps {sorted(unseen)[:9]}")
                applied = step if "pushed" in event else applied
            case "durable":
                durable = event["step"]
            case "job killed":
                applied = durable
            case "resumed" if event["step"] < applied:
                problems.append(f"a trainer resumed at step {event['step']}, and not {applied}")
            case "changed" | "unexpected":
                problems.append(str(event))
    return problems
