"""A mail server (aiosmtpd) and a webhook server on loopback. Each message that they take is a line of JSON.

The path /hung never answers, and /flaky answers 503 until the file `mended` exists.
"""

import asyncio
import email
import email.policy
import http.server
import json
import os
import threading

from aiosmtpd.smtp import SMTP


class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/hung"):
            print(json.dumps({"to": "hung"}), flush=True)
            threading.Event().wait()
        is_taken = not self.path.startswith("/flaky") or os.path.exists("mended")
        if is_taken:
            print(json.dumps({"to": self.path.split("/")[1], "type": self.headers["Content-Type"], **body}), flush=True)
        self.send_response(200 if is_taken else 503)
        self.end_headers()


class Mailbox:
    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        seen = {"rcpt": envelope.rcpt_tos, "subject": message["Subject"], "text": message.get_content()}
        print(json.dumps({"to": "mail", **seen}), flush=True)
        return "250 OK"


async def main():
    hooks = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hook)
    threading.Thread(target=hooks.serve_forever, daemon=True).start()
    mail = await asyncio.get_running_loop().create_server(lambda: SMTP(Mailbox(), hostname="test"), "127.0.0.1", 0)
    print(json.dumps({"http": hooks.server_port, "smtp": mail.sockets[0].getsockname()[1]}), flush=True)
    await mail.serve_forever()


asyncio.run(main())
