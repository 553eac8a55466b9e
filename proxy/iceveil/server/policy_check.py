"""Holds the policies in force against the catalog, in the background. It reports, and never refuses anything."""

import asyncio
import logging
import time
from collections import Counter

from iceveil.api import Refusal
from iceveil.runtime.build import Runtime
from iceveil.steward.findings import CheckFinding
from iceveil.steward.lint import UncheckedTable, UnmatchedGrant, lint_catalog
from iceveil.telemetry import metrics

log = logging.getLogger(__name__)

_FINDINGS = metrics.gauge("policy_findings", "What in the policies does not fit the catalog.", ["kind"])
_CHECKS = metrics.counter("policy_checks_total", "Checks of the policies against the catalog.", ["result"])

_KINDS = {UnmatchedGrant: "grant", UncheckedTable: "warning"}
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60
_MOST_LOGGED = 50


async def check_policies(runtime: Runtime) -> None:
    """Check each new revision at once, and again every `policy_check_interval` since tables change, until cancelled."""
    interval, callers = runtime.config.settings.policy_check_interval, runtime.gate.callers
    for result in ("done", "failed"):
        _CHECKS.labels(result)
    while interval:
        policies = callers.policies
        checking = asyncio.create_task(_check(runtime, policies.revision, interval))
        try:
            # A check of a large catalog must not delay that of a newer revision.
            while callers.policies is policies and not checking.done():
                await asyncio.wait([checking], timeout=_POLL_SECONDS)
        finally:
            checking.cancel()


async def _check(runtime: Runtime, revision: str, interval: float) -> None:
    """Check once, and wait until the next check is due."""
    started = time.monotonic()
    try:
        findings = list(dict.fromkeys(await lint_catalog(runtime)))
    except Exception as error:
        _CHECKS.labels("failed").inc()
        is_refusal = isinstance(error, Refusal)
        cause = str(error) if is_refusal else "iceveil failed"
        log.warning("Policy revision %s could not be checked: %s", revision, cause, exc_info=not is_refusal)
        interval = min(interval, _RETRY_SECONDS)
    else:
        _report(findings, revision, time.monotonic() - started)
    await asyncio.sleep(interval)


def _report(findings: list[CheckFinding], revision: str, seconds: float) -> None:
    kinds = Counter(_KINDS.get(type(each), each.severity) for each in findings)
    for each in sorted(findings, key=lambda each: each.severity != "error")[:_MOST_LOGGED]:
        level = logging.ERROR if each.severity == "error" else logging.WARNING
        hint = f" ({each.hint})" if each.hint else ""
        log.log(level, "Policy revision %s does not fit: %s: %s%s", revision, each.subject, each.message, hint)
    log.info("Policy revision %s was checked in %.1f s. Findings: %d", revision, seconds, len(findings))
    for kind in ("error", "warning", "grant"):
        _FINDINGS.labels(kind).set(kinds[kind])
    _CHECKS.labels("done").inc()
