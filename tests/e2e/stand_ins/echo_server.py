"""Sends back what it gets, and then its end. A connection that begins with "flood" gets bytes for ever instead."""

import os
import socketserver


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 18):
            while data.startswith(b"flood"):
                self.request.sendall(bytes(1 << 16))
            self.request.sendall(data)


socketserver.ThreadingTCPServer.request_queue_size = 1024
with socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["FAIRQ_PORT_WEB"])), Echo) as server:
    print("listening", flush=True)
    server.serve_forever()
