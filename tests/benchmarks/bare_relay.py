"""The least that an aiohttp proxy can do, on the same event loop as iceveil: `bare_relay.py PORT UPSTREAM`."""

import sys

import uvloop
from aiohttp import ClientSession, web


async def application(upstream: str) -> web.Application:
    session = ClientSession()

    async def relay(request: web.Request) -> web.Response:
        async with session.request(request.method, upstream + request.raw_path) as reply:
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    return app


if __name__ == "__main__":
    loop = uvloop.new_event_loop()
    web.run_app(application(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=loop)
