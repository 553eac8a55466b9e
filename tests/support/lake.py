"""Fixtures for a test module that shares one seeded catalog and one proxy."""

import json
from contextlib import contextmanager

from aiohttp import web

from iceveil.cli.demo.story import seed
from tests.support.catalog import Catalog
from tests.support.deployment import Deployment


@contextmanager
def story_lake(tmp_path_factory, policies, settings=None, catalog_options=None, **deployment_options):
    """A proxy in front of the demo's tables. Its `catalog` attribute is the catalog."""
    with Catalog(tmp_path_factory.mktemp("catalog"), **catalog_options or {}) as catalog:
        seed(catalog.sql)
        directory = tmp_path_factory.mktemp("proxy")
        with Deployment(directory, catalog.uri, policies, settings, **deployment_options) as proxy:
            proxy.catalog, proxy.prefix = catalog, catalog.prefix
            yield proxy


def edited(response, edit):
    """For a catalog hook: the response, with `edit` applied to its JSON in place."""
    body = json.loads(response.body)
    edit(body)
    return web.json_response(body, status=response.status)


def editing_loads(edit):
    """A catalog hook that edits each reply that holds a table."""

    async def hook(seen, forward):
        response = await forward()
        return edited(response, edit) if b'"metadata"' in (response.body or b"") else response

    return hook
