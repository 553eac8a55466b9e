"""Reloads the policies on SIGHUP and when their files change: whole, or not at all."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from iceveil.api import ConfigError
from iceveil.config.load import Config, load_config
from iceveil.gate.policies import Policies
from iceveil.server.plugins import close_plugins
from iceveil.server.revisions import lost_policies, with_withdrawals
from iceveil.server.runtime import Runtime
from iceveil.server.stamps import Stamp, arrived_whole, may_have_changed, stamp_of
from iceveil.telemetry import metrics

log = logging.getLogger(__name__)

_RELOADS = metrics.counter("reloads_total", "Attempts to reload the policies.", ["result"])
_IS_STALE = metrics.gauge("policy_stale", "1 while the files on disk are not the policies in force.")
_REVISION = metrics.gauge("policy_revision_info", "1 for the policy revision in force.", ["revision"])

_POLL_SECONDS = 0.25


class Reloader:
    def __init__(self, runtime: Runtime, announce: Callable[[str], None]) -> None:
        """After each attempt, `announce` is told the revision that was last applied."""
        self._runtime, self._entrance = runtime, runtime.gate.entrance
        self._config, self._announce = runtime.config, announce
        self._applied = self._entrance.policies
        self._requested = asyncio.Event()
        self._retiring: set[asyncio.Task[None]] = set()
        self._broken_files: set[Path] = set()
        self._written_in_place: set[Path] = set()
        # A file that changed after it was read counts as not seen yet.
        read_at = self._config.read_at
        self._seen = {path: stamp for path, stamp in self._stamps().items() if not may_have_changed(path, read_at)}
        _REVISION.labels(self._entrance.policies.revision).set(1)
        for result in ("applied", "failed", "held"):
            _RELOADS.labels(result)

    def request(self) -> None:
        self._requested.set()

    async def watch(self) -> None:
        previous = self._seen
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), _POLL_SECONDS)
            is_requested = self._requested.is_set()
            self._requested.clear()
            stamps = await asyncio.to_thread(self._stamps)
            # Only once it has stood still for a poll: a writer may be in the middle of it.
            if is_requested or (stamps == previous and not stamps.items() <= self._seen.items()):
                self._note_changes(stamps)
                result = await self._reload(is_requested=is_requested)
                self._announce(self._applied.revision)
                _RELOADS.labels(result).inc()
                _IS_STALE.set(result != "applied")
            previous = stamps

    def _note_changes(self, stamps: dict[Path, Stamp | None]) -> None:
        for path, stamp in stamps.items():
            if (before := self._seen.get(path)) == stamp:
                continue
            if arrived_whole(before, stamp):
                self._written_in_place.discard(path)
            else:
                self._written_in_place.add(path)
        self._seen = stamps

    def _stamps(self) -> dict[Path, Stamp | None]:
        return {path: stamp_of(path) for path in _files_of(self._applied) | self._broken_files}

    async def _reload(self, *, is_requested: bool) -> str:
        try:
            config = await asyncio.to_thread(load_config, self._config.path)
            self._swap(with_withdrawals(self._entrance.policies, config.settings))
            policies = Policies(config, await self._runtime.upstream.start(config.specs("policy")))
        except ConfigError as error:
            # One of them may be new, and so not watched yet.
            self._broken_files = {Path(problem.file) for problem in error.problems if problem.file}
            log.error("The policies were not reloaded, and the last good ones stay in force: %s", error)
            return "failed"
        except Exception:
            log.exception("The policies were not reloaded, and the last good ones stay in force")
            return "failed"
        is_whole = is_requested or self._written_in_place.isdisjoint(_files_of(policies))
        if not is_whole and (lost := lost_policies(self._applied, policies)):
            log.warning(
                "A file written in place drops %s, and may be cut short. None of it applies until SIGHUP",
                ", ".join(lost),
            )
            await close_plugins(policies.plugins)
            return "held"
        self._apply(config, policies)
        return "applied"

    def _apply(self, config: Config, policies: Policies) -> None:
        old = self._swap(policies)
        log.info("Policy revision %s is in force", policies.revision)
        reloadable = {"policy", "listings", "delegation"}
        if config.settings.model_dump(exclude=reloadable) != self._config.settings.model_dump(exclude=reloadable):
            log.warning("Settings other than policy, listings and delegation take effect at the next restart")
        self._applied, self._written_in_place, self._broken_files = policies, set(), set()
        task = asyncio.create_task(self._retire(old))
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    def _swap(self, policies: Policies) -> Policies:
        old, self._entrance.policies = self._entrance.policies, policies
        _REVISION.labels(old.revision).set(0)
        _REVISION.labels(policies.revision).set(1)
        return old

    async def _retire(self, policies: Policies) -> None:
        """Requests that began under them may still be calling them."""
        await asyncio.sleep(self._config.settings.upstream.timeout)
        await close_plugins(policies.plugins)


def _files_of(policies: Policies) -> set[Path]:
    return {policies.config.path, *(file for inventory in policies.inventories.values() for file in inventory.files)}
