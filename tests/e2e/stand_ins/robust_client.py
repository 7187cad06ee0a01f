"""Runs a job as aio-pika's users would, with a robust connection and a reply queue that has no name."""

import asyncio
import os

import aio_pika


async def main():
    async with await aio_pika.connect_robust(os.environ["FAIRQ_AMQP"]) as connection:
        channel = await connection.channel()
        inbox = await channel.declare_queue(exclusive=True)
        exchange = await channel.get_exchange(os.environ["FAIRQ_NAMESPACE"])
        job = b'{"command": "true", "reply": "finished"}'
        await exchange.publish(aio_pika.Message(job, reply_to=inbox.name, user_id=connection.url.user), "submit")
        async with inbox.iterator(no_ack=True) as answers:
            print((await anext(answers)).body.decode())


asyncio.run(main())
