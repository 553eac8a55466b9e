"""A bucket on loopback that the proxy reads source files from, and that can be told to misbehave or to wait."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO

from iceveil.cli.demo.servers import serving
from tests.support.catalog import Catalog
from tests.support.deployment import Deployment, merged


class FolderIO(PyArrowFileIO):
    """Writes s3:// paths straight into the bucket's folder."""

    def new_input(self, location):
        path = Path(self.properties["folder"], location.removeprefix("s3://"))
        return PyArrowFile(location, str(path), self.fs_by_scheme("file", None))

    new_output = new_input


class Bucket:
    def __init__(self, folder):
        self.folder = folder
        self.fault = None
        """`async def fault(request)`, which answers each GET of a data file instead."""
        self.held = set()
        """A GET of a data file waits while its path holds one of these texts."""
        self.waiting = []

    @contextmanager
    def holding(self, text):
        self.held.add(text)
        try:
            yield
        finally:
            self.held.discard(text)

    def application(self):
        application = web.Application()
        application.router.add_get("/{path:.*}", self._handle)
        return application

    async def _handle(self, request):
        if request.method == "GET" and request.path.endswith(".parquet"):
            self.waiting.append(request.path)
            try:
                while any(text in request.path for text in tuple(self.held)):
                    await asyncio.sleep(0.01)
            finally:
                self.waiting.remove(request.path)
            if self.fault:
                return await self.fault(request)
        return web.FileResponse(self.folder / request.match_info["path"])


async def cut_off(request, body=b"PAR1"):
    """An answer that promises more than it sends."""
    response = web.StreamResponse(headers={"Content-Length": str(len(body) + 100)})
    await response.prepare(request)
    await response.write(body)
    request.transport.close()
    return response


@contextmanager
def bucket_lake(tmp_path_factory, policies, settings):
    """A proxy whose `catalog` keeps its tables in its `bucket`."""
    bucket = Bucket(tmp_path_factory.mktemp("bucket"))
    writing = {"warehouse": "s3://lake", "py-io-impl": f"{__name__}.FolderIO", "folder": str(bucket.folder)}
    with serving(bucket.application()) as endpoint, Catalog(tmp_path_factory.mktemp("catalog"), **writing) as catalog:
        catalog.sql.create_namespace("lake")
        storage = {"s3.endpoint": endpoint, "s3.region": "us-east-1"}
        storage |= {"s3.access-key-id": "test", "s3.secret-access-key": "test"}
        settings = merged({"upstream": {"storage": storage}}, settings)
        with Deployment(tmp_path_factory.mktemp("proxy"), catalog.uri, policies, settings) as proxy:
            proxy.catalog, proxy.bucket = catalog, bucket
            yield proxy
