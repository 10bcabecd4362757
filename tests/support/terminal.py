"""emactl on a pseudo-terminal."""

import contextlib
import os
import re
import select
import subprocess
import termios

from harness import BIN, wait_until


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, *words, columns=120):
        self.outside, self.inside = os.openpty()
        termios.tcsetwinsize(self.inside, (24, columns))
        self.output = b""
        # setsid makes it the process's own terminal, so that Ctrl-C is a signal.
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BIN / "emactl", *map(str, words)],
            stdin=self.inside,
            stdout=self.inside,
            stderr=self.inside,
            env=os.environ | {"TERM": "xterm"},
        )

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.inside)
        os.close(self.outside)

    def read(self):
        while select.select([self.outside], [], [], 0)[0]:
            self.output += os.read(self.outside, 1 << 16)
        return self.output.decode(errors="replace")

    def expect(self, pattern):
        """Waits for a match in what has come since the last."""
        wait_until(lambda: re.search(pattern, self.read()))
        self.output = b""

    def type(self, keys):
        os.write(self.outside, keys)

    def echoes(self):
        return bool(termios.tcgetattr(self.inside)[3] & termios.ECHO)

    def finish(self):
        """Returns the exit status and the rest of the output."""
        wait_until(lambda: (self.read(), self.process.poll())[1] is not None)
        return self.process.returncode, self.read()
