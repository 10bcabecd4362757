"""Kills, stops and cuts off a real daemon and its trainer at random, and checks what they did.

python tests/support/chaos.py --faults 1000 [--in-place]
"""

import argparse
import collections
import contextlib
import logging
import multiprocessing
import random
import re
import sys
import threading
import time
import warnings

import torch

import ema_sidecar as es
from chaos_history import DECAY, History, check, new_weights, set_weights, summary
from harness import Daemon, wait_until
from relay import Relay

NAME = "chaos"
COMPLETED = "event=step_completed"
# How often each fault is drawn. Only TCP has connections that can be cut.
FAULTS = {
    "kill": 50,
    "kill twice": 8,
    "stop cleanly": 10,
    "pause": 15,
    "pause past the timeout": 1,
    "pause and kill": 6,
    "kill the trainer": 6,
    "kill the job": 4,
    "cut": 60,
}
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "ema_sidecar"])


def record_warning(history, text, step):
    if found := re.search(r"checkpoint of step (\d+), so the steps from there to (\d+)", text):
        history.add("restored", checkpoint=int(found[1]), lost=int(found[2]))
    elif "training goes on" in text:
        history.add("outage", step=step, text=text)
    elif "answers again" in text:
        history.add("outage over", step=step)
    else:
        history.add("unexpected", text=text)


def train(history, synced, seed, plant, large, options):
    """`synced` counts the times that the trainer has seen all its pushes applied."""
    torch.set_num_threads(1)
    logging.disable()
    dice, weights = random.Random(seed), new_weights(large)
    options = {"optimizer": dice.choice(["manual", "manual", None]), **options}
    tracker = es.Tracker(weights, name=NAME, schedule=es.Constant(DECAY), **options)
    step = tracker.step
    history.add("resumed", step=step)
    warnings.simplefilter("always")
    warnings.showwarning = lambda text, *_: record_warning(history, str(text), step)
    while True:
        step += 1
        tracker.fence()
        set_weights(weights, step)
        if (plant, step % 10) != ("drop a step", 5):
            tracker.push(step, decay=0.99 if (plant, step % 10) == ("wrong decay", 5) else None)
        if large < 1 << 20:
            time.sleep(dice.random() * 0.004)  # The forward and backward pass.
        if step % 10 == 0:
            with contextlib.suppress(es.Unavailable):
                history.add("snapshot", pushed=step, **summary(tracker.snapshot()))
                synced.value += 1


class Rig:
    def __init__(self, seed, *, local, timeout, plant=None, in_place=False):
        """With `in_place`, every push is a copy, and the daemon is mostly in mid-update."""
        self.in_place = in_place
        self.dice, self.local, self.timeout, self.plant = random.Random(seed), local, timeout, plant
        address = None if local else "127.0.0.1:0"
        self.daemon = Daemon(
            "--checkpoint-steps", "200" if in_place else "25", address=address
        ).start()
        self.relay = None if local else Relay(self.daemon.address)
        self.history = History(self.daemon.folder / "history")
        self.synced = PROCESSES.Value("q", 0, lock=False)
        self.stopping = threading.Event()
        self.reader = threading.Thread(target=self.read)
        self.trainer = None

    def start_trainer(self):
        options = {
            "address": (self.relay or self.daemon).address,
            "if_exists": "resume",
            "on_error": "continue",
            "timeout": self.timeout,
            "transport": "stream" if self.plant == "keep no version" else "auto",
        }
        options |= {"optimizer": None} if self.in_place else {}
        large = 1 << 22 if self.in_place else 1 << 16
        arguments = self.history, self.synced, self.dice.random(), self.plant, large, options
        self.trainer = PROCESSES.Process(target=train, args=arguments)
        self.trainer.start()
        self.await_progress()

    def kill_trainer(self):
        self.trainer.kill()
        self.trainer.join()

    def await_progress(self):
        """After two of its snapshots, the trainer has recorded all that earlier faults did."""
        goal = self.synced.value + 2
        wait_until(lambda: self.synced.value >= goal or not self.trainer.is_alive())
        assert self.trainer.is_alive(), "the trainer has failed"

    def checkpoint(self):
        self.daemon.client.checkpoint(NAME)
        self.history.add("durable", step=self.daemon.client.stats(NAME).durable_step)

    def read(self):
        """Holds a few snapshots through the faults, and notes any that changes."""
        client, held = es.Client(self.daemon.address, timeout=1), collections.deque()
        while not self.stopping.wait(0.5 if self.in_place else 0.05):
            with contextlib.suppress(es.Error):
                snapshot = client.snapshot(NAME)
                held.append((snapshot, summary(snapshot)))
                self.history.add("snapshot", **held[-1][1])
            if len(held) > 8:
                snapshot, before = held.popleft()
                if summary(snapshot) != before:
                    self.history.add("changed", step=snapshot.step)

    def inflict(self, fault):
        daemon, since = self.daemon, time.time()
        if fault == "cut":
            self.relay.cut()
        elif fault == "kill the trainer":
            self.kill_trainer()
            self.start_trainer()
        elif fault == "kill the job":
            self.checkpoint()
            time.sleep(self.dice.random() * 0.05)
            self.kill_trainer()
            daemon.kill()
            self.history.add("job killed")
            daemon.start()
            self.start_trainer()
        else:
            self.interrupt_daemon(fault)
            self.history.add("down", since=since)

    def interrupt_daemon(self, fault):
        daemon = self.daemon
        if fault.startswith("pause"):
            daemon.pause()
            time.sleep(self.timeout * 1.3 if "timeout" in fault else self.dice.random() * 0.1)
            if "kill" not in fault:
                daemon.resume()
                return
        if fault == "stop cleanly":
            daemon.process.terminate()
            assert daemon.process.wait() == 0, daemon.log
        daemon.kill()
        daemon.start()
        if fault == "kill twice":  # The second time, at about when the trainer comes back.
            time.sleep(self.dice.random() * 0.08)
            daemon.kill()
            daemon.start()

    def run(self, faults):
        """Inflicts these faults, and returns the history."""
        try:
            self.start_trainer()
            self.checkpoint()
            self.reader.start()
            for fault in faults:
                time.sleep(self.dice.random() * 0.03)
                self.inflict(fault)
                self.await_progress()
                if fault != "kill the trainer" and "kill" in fault and COMPLETED in self.daemon.log:
                    self.history.add("completed from the slot")
        finally:
            self.stopping.set()
            if self.reader.is_alive():
                self.reader.join()
            self.kill_trainer()
            events = self.history.read()
            self.daemon.close()
            if self.relay:
                self.relay.close()
        return events


def draw(count, seed, *, local):
    """Every kind of fault once, and the rest by chance."""
    kinds = [kind for kind in FAULTS if kind != "cut" or not local]
    dice = random.Random(seed)
    faults = kinds + dice.choices(kinds, [FAULTS[k] for k in kinds], k=max(count - len(kinds), 0))
    return dice.sample(faults, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="half local, and half over TCP")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=3, help="the trainer's")
    parser.add_argument("--in-place", action="store_true", help="all local, amid large updates")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    failed = False
    sides = [True] if arguments.in_place else [True, False]
    for local in sides:
        faults = draw(arguments.faults // len(sides), arguments.seed, local=local)
        options = {"local": local, "timeout": arguments.timeout, "in_place": arguments.in_place}
        events = Rig(arguments.seed, **options).run(faults)
        problems = check(events, local=local, timeout=arguments.timeout)
        last = [event for event in events if event["event"] == "snapshot" and "pushed" in event][-1]
        print("local" if local else "TCP", dict(collections.Counter(faults)))
        print("  events:", dict(collections.Counter(event["event"] for event in events)))
        print(f"  {last['step']} steps, {len(last['missing'])} of them gaps")
        outages = (re.sub(r"unix:\S+", "", e["text"]) for e in events if e["event"] == "outage")
        print("  outages:", dict(collections.Counter(outages)))
        print(f"  {len(problems)} problems", *problems[:10], sep="\n  ", flush=True)
        failed |= bool(problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()
