"""Sends a stored object, or a range of it."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

from aiohttp import web
from aiohttp.abc import AbstractStreamWriter

from iceveil.copies import StoredObject
from iceveil.s3.errors import S3Refusal

_RANGE = re.compile(r"bytes=(\d{0,19})-(\d{0,19})", re.ASCII)
_SENDERS = ThreadPoolExecutor(8, "sendfile")


def byte_range(header: str | None, size: int) -> range | None:
    """None for the whole object. As in S3, a header that is not one well-formed range is ignored."""
    match = _RANGE.fullmatch(header or "")
    if match is None or match.groups() == ("", ""):
        return None
    first, last = match.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(size - int(last), 0)
    if start >= size:
        raise S3Refusal(416, "InvalidRange", "The requested range is not satisfiable")
    return range(start, min(int(last) + 1, size) if first and last else size)


class ObjectResponse(web.StreamResponse):
    """Sends nothing until it is prepared, which is after the request is audited."""

    def __init__(self, request: web.BaseRequest, stored: StoredObject, patience: float) -> None:
        etag = '"' + stored.etag.strip('"') + '"'
        if request.headers.get("If-Match", "*").strip('"') not in ("*", etag.strip('"')):
            raise S3Refusal(412, "PreconditionFailed", "The object is not the one that If-Match names")
        part = byte_range(request.headers.get("Range"), stored.size)
        headers = {
            "ETag": etag,
            "Last-Modified": formatdate(stored.modified, usegmt=True),
            "Accept-Ranges": "bytes",
            "Content-Type": "application/octet-stream",
            "Cache-Control": "private, no-store",
        }
        if part:
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{stored.size}"
        super().__init__(status=206 if part else 200, headers=headers)
        self._stored, self._part, self._patience = stored, part or range(stored.size), patience
        self.content_length = len(self._part)

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter | None:
        is_first_call = not self.prepared
        writer = await super().prepare(request)
        transport = request.transport
        if is_first_call and transport and request.method == "GET" and self._part:
            try:
                await self._send(transport)
            except Exception as error:
                # The length is promised, so the client sees the break and never takes a part for the whole.
                transport.abort()
                raise ConnectionResetError("The object could not be sent whole") from error
        return writer

    async def _send(self, transport: asyncio.Transport) -> None:
        path = self._stored.path
        if path and not transport.get_extra_info("sslcontext") and await _is_flushed(transport):
            await _sendfile(transport.get_extra_info("socket").fileno(), path, self._part, self._patience)
            return
        sent = 0
        async for chunk in self._stored.read(self._part.start, self._part.stop):
            async with asyncio.timeout(self._patience):
                await self.write(chunk)
            sent += len(chunk)
        if sent != len(self._part):
            raise EOFError


async def _is_flushed(transport: asyncio.Transport) -> bool:
    if transport.get_write_buffer_size():
        await asyncio.sleep(0)
    return not transport.get_write_buffer_size() and not transport.is_closing()


async def _sendfile(socket: int, path: Path, part: range, patience: float) -> None:
    """By hand, since uvloop has no sendfile. In a thread, since the file may have to come from the disk."""
    loop = asyncio.get_running_loop()
    # A descriptor of our own: the transport may close its one, and the number then be reused.
    socket = os.dup(socket)
    try:
        position = part.start
        while True:
            sending = loop.run_in_executor(_SENDERS, _send_what_fits, os.dup(socket), path, position, part.stop)
            position = await asyncio.shield(sending)
            if position == part.stop:
                return
            writable = asyncio.Event()
            loop.add_writer(socket, writable.set)
            try:
                async with asyncio.timeout(patience):
                    await writable.wait()
            finally:
                loop.remove_writer(socket)
    finally:
        os.close(socket)


def _send_what_fits(socket: int, path: Path, position: int, end: int) -> int:
    """Closes `socket`, since the caller may be cancelled while this still runs."""
    try:
        with path.open("rb", buffering=0) as file:
            while position < end:
                sent = os.sendfile(socket, file.fileno(), position, end - position)
                if sent == 0:
                    raise EOFError
                position += sent
    except BlockingIOError:
        pass
    finally:
        os.close(socket)
    return position
