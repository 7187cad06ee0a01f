"""A link to RabbitMQ, through pika."""

import asyncio
import base64
import ssl
import uuid
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import pika
from pika.adapters.asyncio_connection import AsyncioConnection

from ._endpoint import Endpoint
from ._errors import Unreachable
from ._link import Link, Receiver

# In seconds. A laptop that wakes finds its connection dead within about this long.
HEARTBEAT = 10
OPENING = 10


class AmqpLink(Link):
    def __init__(self, parameters: pika.ConnectionParameters, login: str, namespace: str, receive: Receiver) -> None:
        super().__init__()
        self._login, self._exchange, self._receive = login, namespace, receive
        self._inbox = f"{namespace}.reply.{uuid.uuid4().hex}"
        self._channel: Any = None
        self.ready: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._connection = AsyncioConnection(
            parameters,
            on_open_callback=self._open_channel,
            on_open_error_callback=self._fail,
            on_close_callback=self._fail,
            custom_ioloop=asyncio.get_running_loop(),
        )

    def send(self, key: str, correlation: str, body: bytes) -> None:
        if self._channel.is_open:
            properties = pika.BasicProperties(reply_to=self._inbox, correlation_id=correlation, user_id=self._login)
            # Each job has a key and is sent until it is answered, so the broker need not store it.
            key = "direct.submit" if key == "express.submit" else key
            self._channel.basic_publish(self._exchange, key, body, properties)

    def close(self) -> None:
        if not (self._connection.is_closed or self._connection.is_closing):
            self._connection.close()

    def _open_channel(self, connection: AsyncioConnection) -> None:
        connection.channel(on_open_callback=self._listen)

    def _listen(self, channel: Any) -> None:
        def take(_channel: object, _method: object, properties: pika.BasicProperties, body: bytes) -> None:
            self._receive(properties.correlation_id or "", body)

        def consume(_frame: object) -> None:
            channel.basic_consume(self._inbox, take, auto_ack=True, callback=lambda _: self.ready.set_result(""))

        self._channel = channel
        channel.add_on_close_callback(self._fail)
        channel.add_on_cancel_callback(lambda _: self.end("the broker has deleted the queue for answers"))
        channel.queue_declare(self._inbox, exclusive=True, callback=consume)

    def _fail(self, _source: object, cause: object) -> None:
        self.end(str(cause) or repr(cause))


async def connect(endpoint: Endpoint, receive: Receiver) -> Link:
    """Tries each broker once."""
    causes = []
    for url in endpoint.urls:
        parameters, login = _parameters(url, endpoint.urls)
        link = AmqpLink(parameters, login, endpoint.namespace, receive)
        await asyncio.wait([link.ready, link.ended], timeout=OPENING, return_when=asyncio.FIRST_COMPLETED)
        if link.ready.done() and not link.ended.done():
            return link
        link.close()
        cause = link.ended.result() if link.ended.done() else f"no answer in {OPENING} s"
        causes.append(f"{parameters.host}:{parameters.port} as {login}: {cause}")
    raise Unreachable("can't reach the broker at " + "; at ".join(causes))


def _parameters(url: str, all_urls: tuple[str, ...]) -> tuple[pika.ConnectionParameters, str]:
    try:
        parts = urlsplit(url)
        port = parts.port or {"amqp": 5672, "amqps": 5671}[parts.scheme]
    except (ValueError, KeyError):
        # The parser's own message may quote the password.
        form = "amqp://USER:PASSWORD@HOST:PORT/VHOST; percent-encode any of / ? # @ in the password"
        raise Unreachable(f"the broker's URL is not of the form {form}") from None
    host, login = parts.hostname or "localhost", unquote(parts.username or "guest")
    if parts.scheme == "amqp" and "cacert" in parts.query:
        raise Unreachable(f"the URL of the broker at {host} names a certificate, but is not amqps://")
    parameters = pika.ConnectionParameters(
        host,
        port,
        unquote(parts.path[1:]) or "/",
        pika.PlainCredentials(login, unquote(parts.password or "guest")),
        heartbeat=HEARTBEAT,
        client_properties={"connection_name": "fairq python"},
    )
    if parts.scheme == "amqps":
        parameters.ssl_options = pika.SSLOptions(_trust([url, *all_urls]), host)
    return parameters, login


def _trust(urls: list[str]) -> ssl.SSLContext:
    """Trusts only the first authority that a URL names, or else the system's."""
    for query in (parse_qs(url.partition("?")[2].replace("+", "%2B")) for url in urls):
        try:
            if "cacert" in query:
                return ssl.create_default_context(cadata=base64.urlsafe_b64decode(query["cacert"][0] + "=="))
            if "cacertfile" in query:
                return ssl.create_default_context(cafile=query["cacertfile"][0])
        except (OSError, ValueError) as error:
            raise Unreachable(f"the certificate that the broker's URL names can't be used: {error}") from None
    return ssl.create_default_context()
