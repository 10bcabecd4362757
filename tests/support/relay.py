"""A TCP relay on loopback, whose connections a test can cut."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = set()
        self._is_mute = lambda: False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for one in list(self._sockets):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def mute_when(self, condition):
        """Drops what the target sends while the condition holds."""
        self._is_mute = condition

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            self._sockets |= {client, server}
            answers = [server, client, lambda: self._is_mute()]
            back = threading.Thread(target=self._pump, args=answers, daemon=True)
            back.start()
            self._pump(client, server)
            back.join()
            self._sockets -= {client, server}

    @staticmethod
    def _pump(source, sink, drops=lambda: False):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not drops():
                    sink.sendall(data)
        for one in (source, sink):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
