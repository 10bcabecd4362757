"""Raises KeyboardInterrupt at each line of the package in turn."""

import contextlib
import gc
import itertools
import os
import signal
import sys

import torch

import ema_sidecar as es

PACKAGE = os.path.dirname(es.__file__)


class Interrupt:
    """A context in which one line of the package is interrupted, if that many are run."""

    def __init__(self, line, as_signal):
        self.lines_left, self.as_signal = line, as_signal
        self.came = False

    def __enter__(self):
        gc.disable()  # Python drops an exception that comes inside a finalizer.
        self.handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(self._on_call)

    def __exit__(self, kind, *_):
        sys.settrace(None)
        signal.signal(signal.SIGINT, self.handler)
        gc.enable()
        assert kind is not None or not self.came, "the interrupt was swallowed"
        return kind is KeyboardInterrupt

    def _on_call(self, frame, *_):
        # A generator that is dropped half-way runs its lines in a finalizer too.
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        return self._on_line if is_ours and frame.f_code.co_name != "<genexpr>" else None

    def _on_line(self, frame, event, _):
        self.lines_left -= event == "line"
        if self.lines_left == 0 and not self.came:
            self.came = True
            if self.as_signal:
                signal.raise_signal(signal.SIGINT)
            raise KeyboardInterrupt
        return self._on_line


def at_every_line():
    """Yields contexts, until one has run to its end with no interrupt."""
    for line in itertools.count(1):
        yield (interrupt := Interrupt(line, as_signal=line % 2 == 0))
        if not interrupt.came:
            assert line > 10, "hardly a line of the package was run"
            return


@contextlib.contextmanager
def again_and_again(method, times):
    """Interrupts `times` calls in a row of a tensor's method, as a key that is held down does."""

    class Mode(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function.__name__ == method
            if function.__name__ == method and 2 <= self.calls < 2 + times:
                raise KeyboardInterrupt
            return function(*args, **kwargs or {})

    with Mode():
        yield
