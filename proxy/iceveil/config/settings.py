"""The typed form of iceveil.yaml."""

import math
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    PositiveInt,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    field_validator,
    model_validator,
)

from iceveil.api import Document, Duration, OneOrMore, Options, RelativePath, Size, TableName, Text, Url

MIN_SECRET_LENGTH = 32


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(value: Any) -> Any:
    if isinstance(value, Address):
        return value
    host, _, port = str(value).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{value!r} is not a host and port such as 127.0.0.1:8181")
    return Address(host.strip("[]"), int(port))


def _long_enough(secrets: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if min(map(len, [secrets] if isinstance(secrets, str) else secrets), default=0) < MIN_SECRET_LENGTH:
        raise ValueError(f"must have {MIN_SECRET_LENGTH} or more characters; make one with `openssl rand -hex 32`")
    return secrets


def _store_location(location: str, info: ValidationInfo) -> str:
    if location.startswith("s3://") and location.removeprefix("s3://").strip("/"):
        return location.rstrip("/")
    if "://" in location:
        raise ValueError("must be a folder or s3://bucket/prefix")
    return str((Path((info.context or {}).get("directory", ".")) / location).absolute())


def _moment(value: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a time such as 2027-01-31 or 2027-01-31T18:00:00+01:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


Moment = Annotated[datetime, BeforeValidator(_moment), WithJsonSchema({"type": "string"})]
Listen = Annotated[Address, BeforeValidator(_address), WithJsonSchema({"type": "string"})]
BaseUrl = Annotated[Url, AfterValidator(lambda url: url.rstrip("/"))]
Period = Annotated[Duration, Field(gt=0)]
# pydantic would turn a FileText into a plain string.
RotatingSecret = Annotated[Text, WrapValidator(lambda text, check: check(text) and text)]


class NoAuth(Options):
    type: Literal["none"] = "none"
    """Send no credentials."""


class BearerAuth(Options):
    type: Literal["bearer"]
    """Send a bearer token."""
    token: RotatingSecret = Field(repr=False)
    """The token. As `${file:PATH}`, it is read again when the file changes."""


class OAuth2Auth(Options):
    type: Literal["oauth2"]
    """Log in with OAuth 2 client credentials."""
    token_url: Url | None = None
    """Where to log in. Default: the catalog's own `/v1/oauth/tokens`."""
    client_id: Text | None = None
    """The client's id. Snowflake Horizon takes none."""
    client_secret: RotatingSecret = Field(repr=False)
    """The client's secret. As `${file:PATH}`, it is read again for each login."""
    scope: str | None = "catalog"
    """The scope to ask for. With `""`, none is sent."""
    audience: Text | None = None
    """The audience to ask for, where the identity provider needs one."""


class GoogleAuth(Options):
    type: Literal["google"]
    """Log in to Google Cloud, as for BigLake. This needs `iceveil[google]`."""
    credentials_file: RelativePath | None = None
    """A service account's key, or another of Google's credential files. Default: Application Default Credentials."""
    scopes: OneOrMore = ("https://www.googleapis.com/auth/cloud-platform",)
    """The scopes to ask for."""


class AzureAuth(Options):
    type: Literal["azure"]
    """Log in to Microsoft Entra ID, as for OneLake. This needs `iceveil[azure]`."""
    tenant_id: Text | None = None
    """The application's tenant. Default: the identity that `DefaultAzureCredential` finds."""
    client_id: Text | None = None
    """The application's id."""
    client_secret: RotatingSecret | None = Field(None, repr=False)
    """The application's secret. Set it with `tenant_id` and `client_id`, or set none of them."""
    scope: Text = "https://storage.azure.com/.default"
    """The scope to ask for."""
    authority: Url | None = None
    """A sovereign cloud's login server. Default: the public cloud's."""

    @model_validator(mode="after")
    def _whole_application_or_none(self) -> Self:
        if (self.tenant_id, self.client_id, self.client_secret).count(None) not in (0, 3):
            raise ValueError("needs all of tenant_id, client_id and client_secret, or none")
        return self


class SigV4Auth(Options):
    type: Literal["sigv4"]
    """Sign each call with AWS Signature Version 4."""
    region: Text
    """The AWS region to sign for."""
    service: Text
    """The AWS service to sign for, such as `glue` or `s3tables`."""
    access_key_id: Text | None = None
    """The key to sign with. Default: the AWS credential chain."""
    secret_access_key: Text | None = Field(None, repr=False)
    """The secret of `access_key_id`. Set both or neither."""
    session_token: Text | None = Field(None, repr=False)
    """The session token of a temporary key."""

    @model_validator(mode="after")
    def _both_keys_or_neither(self) -> Self:
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise ValueError("needs both access_key_id and secret_access_key, or neither")
        return self


Auth = Annotated[NoAuth | BearerAuth | OAuth2Auth | SigV4Auth | GoogleAuth | AzureAuth, Field(discriminator="type")]


class Upstream(Options):
    uri: BaseUrl
    """The catalog's address, without `/v1`."""
    warehouse: OneOrMore = ()
    """The warehouses to serve. The first is the default, and any other is refused. Default: the catalog's own
    default."""
    prefix: str | None = None
    """The path prefix, for a catalog that needs one and does not announce it. Default: from its `/v1/config`."""
    auth: Auth = NoAuth()
    """How the proxy logs in to the catalog."""
    read_auth: Auth | None = None
    """A login to which the catalog vends read-only keys. Exempt callers without `write` get those keys and read
    straight from storage. Without it, they read through the proxy."""
    forward_caller_token: bool = False
    """Send each caller's own token to the catalog, so that its access rules apply as well."""
    access_delegation: Literal["vended-credentials", "remote-signing", "none"] = "vended-credentials"
    """How the proxy asks the catalog for access to the files that it reads. With `none`, no load of a table asks, not
    even an engine's."""
    storage: dict[str, str] = Field({}, repr=False)
    """FileIO settings for the proxy's reads. One that iceveil cannot honour is an error. Credentials that the catalog
    vends are used too."""
    extra_locations: tuple[Text, ...] = ()
    """Where a table's files may lie, besides under its own location. Every table may name files there."""
    headers: dict[str, str] = Field({}, repr=False)
    """Headers to send with every call, such as `Polaris-Realm`."""
    ca_file: RelativePath | None = None
    """Certificate authorities to trust besides the system's. Plugins' calls trust them too."""
    timeout: Period = 60
    """The time for one call to the catalog. Past it the caller gets 503, or 502 for a commit that was sent."""

    @property
    def default_warehouse(self) -> str | None:
        return next(iter(self.warehouse), None)

    @model_validator(mode="after")
    def _prefix_is_for_one_warehouse(self) -> Self:
        if self.prefix is not None and len(self.warehouse) > 1:
            raise ValueError("`prefix` cannot serve several warehouses; remove it, and the catalog will say")
        return self

    @model_validator(mode="after")
    def _forwarding_needs_delegation(self) -> Self:
        if self.forward_caller_token and self.access_delegation == "none":
            raise ValueError("`forward_caller_token` needs access delegation, which shows who may read a table's rows")
        return self


_SHORTEST_STS_SECONDS = 900


class Sts(Options):
    role_arn: Text
    """The role to assume. A session policy narrows it to reading one governed table."""
    endpoint: Url | None = None
    """The STS server. Default: the store's `s3.endpoint`, or else AWS."""
    duration: Annotated[Duration, Field(ge=_SHORTEST_STS_SECONDS)] = 3600
    """How long the credentials last, from 15 minutes up to `store.key_grace`. They cannot be revoked. If the proxy
    itself runs under an assumed role, AWS allows one hour at most, and that is used."""


class Store(Options):
    location: Annotated[Text, AfterValidator(_store_location)] = "store"
    """A folder on a local disk, or an `s3://bucket/prefix` that replicas share."""
    storage: dict[str, str] = Field({}, repr=False)
    """The bucket's `s3.*` settings, which override those of `upstream.storage`. Keys or encryption given here replace
    that section's whole."""
    ttl: Period = 24 * 3600
    """How long an object stays after its last use."""
    lease: Period = 3600
    """How long the whole files of `sts` are safe from eviction after a plan. Keep it above your longest query."""
    key_ttl: Period = 12 * 3600
    """How long storage keys and plan ids last."""
    key_grace: Duration = 3600
    """How long storage keys outlive the login that got them. Setting `key_ttl` without this key lifts the limit."""
    sts: Sts | None = None
    """Lets engines that plan on the server read the store's bucket directly."""
    max_size: Size = 20 * 2**30
    """Past this size, the least recently used chunks go, and then other objects. No read is refused for that, except a
    plan under `sts` when leased files fill the store."""
    max_copy_size: Size = 10 * 2**30
    """The most that one read may have prepared before it is listed. Past it the read gets 400."""

    @model_validator(mode="before")
    @classmethod
    def _chosen_key_ttl_lifts_the_grace(cls, given: object) -> object:
        return {"key_grace": math.inf} | given if isinstance(given, dict) and "key_ttl" in given else given

    @field_validator("sts")
    @classmethod
    def _sts_keys_end_within_the_grace(cls, sts: Sts | None, info: ValidationInfo) -> Sts | None:
        # Callers share these keys, so their life cannot follow one login's.
        grace = info.data.get("key_grace", math.inf)
        if sts and grace < _SHORTEST_STS_SECONDS:
            raise ValueError("needs a `key_grace` of at least 15m, since STS issues no shorter keys")
        return sts and sts.model_copy(update={"duration": min(sts.duration, grace)})

    @model_validator(mode="after")
    def _sts_needs_a_bucket(self) -> Self:
        if self.sts and not self.location.startswith("s3://"):
            raise ValueError("`sts` needs a `location` that starts with s3://")
        return self


class Builds(Options):
    executor: Literal["local", "ray"] = "local"
    """Whether files are counted and prepared in the proxy or on a Ray cluster."""
    ray_address: Text = "auto"
    """The Ray head's `host:port`, or `auto` for the cluster that this machine belongs to."""
    concurrency: PositiveInt = Field(default_factory=lambda: min(os.cpu_count() or 1, 8))
    """How many jobs of one caller a worker computes at once. As many again may be fetching, and four times as many
    counting. Default: the number of cores, up to 8."""
    per_caller: PositiveInt = 8
    """How many plans and manifest lists of one caller may wait for files to be counted or prepared, in one worker. The
    next gets 503. Reads of files always queue."""
    queue: PositiveInt = 256
    """The same limit as `per_caller`, for all callers together."""
    copy_chunks: bool = True
    """Copy the Parquet column chunks that no policy touches, instead of encoding them again."""
    lazy: bool | None = None
    """Prepare a file when it is first read, instead of before it is listed. It cannot be true without `copy_chunks`.
    Default: the value of `copy_chunks`."""
    max_counted_rows: PositiveInt = 2_000_000_000
    """The most source rows that one manifest list may have to pass through a row filter or deletes. Past it the list
    gets 400."""

    @property
    def is_lazy(self) -> bool:
        return self.copy_chunks if self.lazy is None else self.lazy

    @model_validator(mode="after")
    def _declared_sizes_need_copied_chunks(self) -> Self:
        if self.lazy and not self.copy_chunks:
            raise ValueError(
                "`lazy` cannot be true with `copy_chunks: false`: a declared size would tell of hidden rows"
            )
        return self


class Limits(Options):
    memory: Size | None = None
    """The memory for the whole proxy, which its workers share evenly: caches, work in progress and unsent bytes. Each
    worker needs 300MiB or more. Default: nine tenths of the container's limit, or outside one half of the machine's
    memory, up to 4GiB a worker."""
    body_size: Size = 16 * 2**20
    """The largest request body, after decompression. A larger one gets 413."""
    header_size: Size = 32 * 2**10
    """The longest header or request line. A longer one gets 400. A login's body may be four times this."""
    json_depth: Annotated[int, Field(gt=0, le=250)] = 200
    """The deepest nesting in a request body, at most 250. A deeper one gets 400."""
    filter_depth: Annotated[int, Field(gt=0, le=250)] = 150
    """The deepest nesting in a scan's filter, at most 250. A deeper one gets 400."""
    in_list_length: PositiveInt = 100_000
    """The most values in one list of a scan's filter. A longer list gets 400."""
    client_timeout: Period = 75
    """How long a client may idle, or take to send its headers, send its body or accept more of a file. A slow body gets
    408; otherwise the connection is closed."""
    plugin_timeout: Period = 10
    """The time for one call to a plugin. Past it the request gets 503."""
    plan_wait: Duration = 10
    """How long a client that can poll waits for a plan, before it is told `submitted`."""
    requests_per_caller: PositiveInt = 16
    """How many catalog requests of one caller are worked on at once. The rest wait, and after `client_timeout` get
    503."""
    reads_per_caller: PositiveInt = 64
    """The same limit for requests to the S3 endpoint, until each one's answer begins."""
    failed_logins: PositiveInt = 20
    """How many logins from one address may fail in a minute. Further failures get 429, and valid logins still pass."""


class Tls(Options):
    cert_file: RelativePath
    """The certificate chain, in PEM."""
    key_file: RelativePath
    """The private key, in PEM."""


class Shutdown(Options):
    delay: Duration = 0
    """How long to keep accepting after going unready, so that load balancers notice."""
    timeout: Period = 60
    """How long the requests in flight have to finish."""


class PluginEntry(Options):
    """Every other key is one of the plugin's own options."""

    model_config = ConfigDict(extra="allow")

    plugin: Text
    """The name of an installed plugin."""
    name: Text | None = None
    """What this entry is called in audit records and metrics. Default: the plugin's name."""


class IdentityEntry(PluginEntry):
    user_prefix: str = ""
    """Put before each user's name, so that two sources' users cannot collide."""


class Delegation(Options):
    actor: Text
    """The user name of the shared engine."""
    users: tuple[Text, ...] = Field(min_length=1)
    """Whom the actor may act for. `*` matches any run of characters."""
    except_users: tuple[Text, ...] = ()
    """Whom the actor may never act for. `*` works here too."""

    def allows(self, actor: str, user: str) -> bool:
        def named(patterns: tuple[str, ...]) -> bool:
            return any(re.fullmatch(".*".join(map(re.escape, text.split("*"))), user, re.DOTALL) for text in patterns)

        return self.actor == actor and named(self.users) and not named(self.except_users)


class Listing(Options):
    tables: tuple[TableName, ...]
    """The full names of the shared tables."""
    consumers: tuple[Text, ...]
    """The users who may read them. Each needs the role `external`."""
    warehouse: Text | None = None
    """Where the tables are. Default: the first of `upstream.warehouse`."""
    expires: Moment | None = None
    """When its consumers lose access. A date means the start of that day, and a time without an offset is in UTC."""

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC)


class ConsoleLogin(Options):
    issuer: Url
    """The OpenID Connect provider. A `jwt` entry of `identity` must accept the access tokens that it issues."""
    client_id: Text
    """A client whose redirect URI is `<public_url>/iceveil/console/callback`."""
    client_secret: Text | None = Field(None, repr=False)
    """Default: the client is a public one."""
    scope: Text = "openid"
    """The scopes to ask for, separated by spaces."""


class Console(Options):
    roles: tuple[Text, ...] = Field(min_length=1)
    """Who may sign in. They see every table's name and columns, the policies and the audit trail."""
    login: ConsoleLogin | None = None
    """Single sign-on. Without it, people sign in with an access token."""
    session_ttl: Period = 8 * 3600
    """How long a session lasts at most. It never outlasts the credential that began it."""


class Settings(Document):
    listen: Listen = Address("127.0.0.1", 8181)
    """Where the catalog API and governed files are served."""
    admin_listen: Listen = Address("127.0.0.1", 9464)
    """Where `/healthz`, `/readyz` and `/metrics` are served, with no login."""
    public_url: BaseUrl | None = None
    """How engines reach the proxy. It may have a path, which a load balancer may keep or strip. Default: from
    `listen`."""
    secret: Annotated[OneOrMore, AfterValidator(_long_enough)] = Field(repr=False)
    """32 or more characters that seal tokens, keys and plan ids. In a list, the first seals and all can open."""
    hash_key: Annotated[str, AfterValidator(_long_enough)] | None = Field(None, repr=False)
    """32 or more characters for `keyed_hash`. It is separate from `secret`, so that rotating that changes no data."""
    workers: PositiveInt = 1
    """How many processes share the ports."""
    decision_ttl: Duration = 5
    """How long file reads and remote policy answers may reuse a decision."""
    policy_check_interval: Duration = 900
    """How often each worker holds the policies against the catalog, besides at each reload. 0 turns both off."""
    access_token_ttl: Period = 3600
    """How long a token from `/v1/oauth/tokens` lasts."""
    trusted_proxies: tuple[IPvAnyNetwork, ...] = ()
    """The networks of load balancers whose `X-Forwarded-For` gives the client's address."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    tls: Tls | None = None
    """Serves `listen` over TLS."""
    shutdown: Shutdown = Shutdown()
    """How the proxy stops on SIGTERM."""
    upstream: Upstream
    """The catalog that iceveil stands in front of."""
    store: Store = Field(default={})  # type: ignore[assignment]  # Validated, so that it lies beside the file.
    """The cache of governed files."""
    builds: Builds = Field(default_factory=Builds)
    """How governed files are counted and prepared."""
    limits: Limits = Limits()
    """Bounds on each request. The counts are for one worker."""
    console: Console | None = None
    """Serves the web console at `/iceveil/console/` on `listen`."""
    identity: tuple[IdentityEntry, ...] = Field(min_length=1)
    """The plugins that identify callers. They are tried in order."""
    policy: tuple[PluginEntry, ...] = Field(min_length=1)
    """The plugins that decide what each caller may do and see."""
    audit: tuple[PluginEntry, ...] = Field((PluginEntry(plugin="stdout"),), min_length=1)
    """The sinks that receive each audit record, in order."""
    delegation: tuple[Delegation, ...] = ()
    """The shared engines that may act for other users."""
    listings: dict[Text, Listing] = Field({})
    """Read-only catalogs for outside consumers, by name."""

    @property
    def base_url(self) -> str:
        return self.public_url or f"{'https' if self.tls else 'http'}://{self.listen}"
