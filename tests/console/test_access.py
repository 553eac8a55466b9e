"""Who gets in, and what the cookie is good for."""

import re

import pytest
import requests

from tests.console.lake import POLICIES, SETTINGS, Browser, steward, text_of
from tests.invariants.test_faults import files_limited_to
from tests.support.deployment import Deployment, eventually, sign_jwt

PAGES = ["", "tables", "table", "view-as", "policies", "policy", "audit", "audit.csv", "record", "try"]


def test_the_console_is_off_unless_configured(filled_catalog, tmp_path):
    with Deployment(tmp_path, filled_catalog.uri, POLICIES) as proxy:
        reply = Browser(proxy).get("sign-in")
    assert not reply.ok
    assert "html" not in reply.headers["Content-Type"]


@pytest.mark.parametrize("page", PAGES)
def test_every_page_asks_a_stranger_to_sign_in(proxy, page):
    reply = Browser(proxy).get(page, table="crm.people")
    assert "/sign-in?next=" in reply.url
    assert "Access token" in text_of(reply)


@pytest.mark.parametrize(
    ("token", "status", "reason"),
    [
        (sign_jwt("ana", "ANALYST"), 403, "ana holds none of the roles"),
        ("nonsense", 401, "not one that any configured identity source recognises"),
        ("two\nlines", 401, "on one line"),
    ],
    ids=["no role", "unknown", "garbled"],
)
def test_a_refused_sign_in_says_why_and_is_audited(proxy, token, status, reason):
    browser = Browser(proxy)
    reply = browser.sign_in(token)
    assert (reply.status_code, reason in text_of(reply)) == (status, True)
    assert "iceveil_console" not in browser.http.cookies
    assert proxy.audit(query_id=reply.headers["X-Iceveil-Query-Id"])[0]["outcome"] == "denied"


@pytest.mark.parametrize(
    ("asked", "reached"),
    [
        ("/iceveil/console/audit?table=crm.people", "/iceveil/console/audit?table=crm.people"),
        ("/iceveil/console/audit.csv?user=ana", "/iceveil/console/audit.csv?user=ana"),
        ("//elsewhere.example/", "/iceveil/console/"),
        ("/iceveil/console/../../v1/config", "/iceveil/console/"),
        ("/iceveil/console/\r\nX: y", "/iceveil/console/"),
    ],
)
def test_signing_in_leads_only_to_the_consoles_own_pages(proxy, asked, reached):
    assert Browser(proxy).sign_in(sign_jwt("stella", "STEWARD"), next=asked).headers["Location"] == reached


def test_the_cookie_opens_nothing_else_and_nothing_else_is_a_cookie(proxy):
    token, browser = sign_jwt("stella", "STEWARD", "OWNER"), Browser(proxy)
    header = browser.sign_in(token).headers["Set-Cookie"]
    assert all(each in header for each in ("HttpOnly", "SameSite=Lax", "Path=/iceveil/console/"))
    cookie = browser.http.cookies["iceveil_console"]
    assert requests.get(f"{proxy.url}/v1/config", cookies={"iceveil_console": cookie}, timeout=30).status_code == 401
    for bearer in (cookie, f"iceveil_at_{cookie}"):
        assert proxy.http("", token=bearer).get("/v1/config").status_code == 401
    form = {"grant_type": "client_credentials", "client_id": "stella", "client_secret": token}
    access = requests.post(f"{proxy.url}/v1/oauth/tokens", form, timeout=30).json()["access_token"]
    for value in (token, access.removeprefix("iceveil_at_"), cookie[:-2]):
        assert "/sign-in" in requests.get(browser.root + "try", cookies={"iceveil_console": value}, timeout=30).url


def test_a_form_needs_its_own_sessions_token_and_origin(proxy):
    browser, other = steward(proxy), steward(proxy)
    for page in ("try", "sign-out"):
        assert browser.post(page, csrf="").status_code == 403
        assert browser.post(page, csrf=other.csrf("try")).status_code == 403
    browser.http.headers["Sec-Fetch-Site"] = "same-site"
    assert browser.post("sign-out").status_code == 403
    form = {"token": sign_jwt("stella", "STEWARD"), "csrf": Browser(proxy).csrf("sign-in")}
    assert requests.post(browser.root + "sign-in", form, timeout=30).status_code == 403
    other.post("sign-out")
    assert "/sign-in" in other.get("try").url


def test_pages_allow_no_inline_or_outside_code(proxy):
    browser = steward(proxy)
    for page in [*PAGES, "sign-in", "nowhere"]:
        reply = browser.get(page)
        assert reply.status_code < 500, page
        assert reply.headers["Content-Security-Policy"].startswith(
            "default-src 'none'; script-src 'self'; style-src 'self';"
        )
        assert reply.headers["Cache-Control"] == "no-store"
        assert not re.search(r'<style|<script(?! src="/)| style="| on\w+="|(src|href)="(?![/#])', reply.text), page


def test_a_session_ends_when_its_token_is_revoked(proxy):
    browser = Browser(proxy)
    token = proxy.run("token", "create", "--user", "tess", "--role", "STEWARD").stdout.strip()
    eventually(lambda: browser.sign_in(token).status_code == 303)
    assert proxy.run("token", "revoke", proxy.audit(user_name="tess")[-1]["credential_id"]).returncode == 0
    ended = eventually(lambda: "was revoked" in (reply := browser.get("policy", name="m")).text and reply.text)
    assert "sign-in?next=%2Ficeveil%2Fconsole%2Fpolicy%3Fname%3Dm" in ended
    assert "iceveil_console" not in browser.http.cookies


def test_a_session_ends_with_its_credential_and_signing_out_works_then_and_from_an_older_tab(proxy):
    browser = Browser(proxy)
    browser.sign_in(sign_jwt("stella", "STEWARD", lifetime=5))
    assert browser.get("try").url.endswith("/try")
    older = browser.csrf("try")
    eventually(lambda: "/sign-in" in browser.get("try").url)
    assert browser.http.post(browser.root + "sign-out", {"csrf": older}).ok
    assert "iceveil_console" not in browser.http.cookies

    browser.sign_in(sign_jwt("stella", "STEWARD"))
    assert browser.http.post(browser.root + "sign-out", {"csrf": older}, headers={"Sec-Fetch-Site": "same-origin"}).ok
    assert "iceveil_console" not in browser.http.cookies


def test_under_a_path_the_console_follows_reloads(filled_catalog, tmp_path):
    with_role = POLICIES | {"users": {"ana": {"roles": ["STEWARD"]}}}
    proxy = Deployment(tmp_path, filled_catalog.uri, with_role, SETTINGS)
    proxy.write("iceveil.yaml", proxy.settings | {"public_url": f"{proxy.url}/lake"})
    with proxy:
        browser = Browser(proxy, "/lake")
        assert browser.sign_in(sign_jwt("ana")).headers["Location"] == "/lake/iceveil/console/"
        links = re.findall('(?:href|src|action)="(/[^"]*)"', browser.get("policies").text)
        assert links and all(link.startswith("/lake/iceveil/console/") for link in links)

        proxy.write("policies.yaml", "masks: [")
        eventually(lambda: "The last reload failed" in text_of(browser.get("try")))
        assert "mask_email" in browser.read("policies")
        reply = browser.get("table", table="crm.people")
        assert (reply.status_code, "not the revision in force" in text_of(reply)) == (503, True)

        proxy.reload(with_role | {"masks": {}})
        page = browser.read("table", table="crm.people")
        assert "no_salary" in page and "mask_email" not in page and "reload failed" not in page

        proxy.reload(POLICIES)
        assert browser.get("policies").status_code == 403
        assert "iceveil_console" not in browser.http.cookies


def test_a_deny_on_every_table_ends_the_session(filled_catalog, tmp_path):
    denies = {
        "one_namespace": {"users": ["stella"], "tables": ["crm.*"]},
        "someone_else": {"users": ["ana"], "tables": ["**"]},
        "on_trial_too": {"users": ["stella"], "tables": ["**"], "mode": "shadow"},
    }
    with Deployment(tmp_path, filled_catalog.uri, POLICIES | {"denies": denies}, SETTINGS) as proxy:
        browser = steward(proxy)
        assert "mask_email" in text_of(browser.get("policies"))

        proxy.reload(POLICIES | {"denies": {"stolen_laptop": {"users": ["stella"], "tables": ["**"]}}})
        reply = browser.get("policies")
        assert (reply.status_code, "stolen_laptop" in text_of(reply)) == (403, True)
        assert "iceveil_console" not in browser.http.cookies
        assert browser.sign_in(sign_jwt("stella", "STEWARD")).status_code == 403


def test_a_look_that_cannot_be_audited_is_refused(filled_catalog, tmp_path):
    with Deployment(tmp_path, filled_catalog.uri, POLICIES, SETTINGS) as proxy:
        browser = steward(proxy, "OWNER")
        assert "ada@example.com" in browser.read("view-as", table="crm.people", roles="OWNER")
        with files_limited_to(proxy, 1):
            reply = browser.get("view-as", table="crm.people", roles="OWNER")
        assert reply.status_code == 503 and "@example.com" not in reply.text
