"""The dashboard in headless Chromium. With CKPTD_TEST_SCREENSHOTS set to a folder, the tests leave pictures there."""

import contextlib
import math
import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.cluster import Ranks, close, restore, save, wait
from support.processes import Dashboard, cli, flip, free_port, need
from support.states import weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
expect.set_options(timeout=30_000)

MARKUP = '<img src=x onerror="window.ran=1"><b>&amp;'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a sidecar's page. No script may fail, and nothing may be loaded from elsewhere."""
    faults = []
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:

        def open_page(sidecar, fragment=""):
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(error.message))
            page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
            page.on("request", lambda request: request.url.startswith(sidecar.url) or faults.append(request.url))
            page.goto(sidecar.url + fragment)
            return page

        yield open_page
    assert faults == []


def picture(page, name, **options):
    if folder := os.environ.get("CKPTD_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True, **options)


def fact(page, name):
    return page.locator(f"[data-fact={name}]")


def test_from_empty_to_live_to_offline_and_back(serve, visit):
    sidecar = serve("--http", f"127.0.0.1:{free_port()}")
    page = visit(sidecar)
    expect(page.locator("#summary")).to_contain_text("No runs yet")
    picture(page, "empty")
    ckpt = sidecar.client()
    ckpt.restore({})
    ckpt.save(7, weights(1), metrics={"loss": 0.5}).wait()
    expect(fact(page, "durable")).to_contain_text(re.compile(r"\d+ s agoStep 7, 1\.0 MiB"))
    expect(fact(page, "flush")).to_contain_text("1.0 MiB uploaded")
    ckpt.save(8, weights(2), metrics={"loss": math.nan}).wait()
    expect(page.locator("#metrics figcaption")).to_have_text("loss NaN (1 not finite)")
    expect(page.locator("#timeline .plot .mark.durable")).to_have_count(2)
    sidecar.kill()
    expect(page.locator("#banners")).to_contain_text("The sidecar can't be reached")
    picture(page, "offline")
    sidecar.start()
    expect(page.locator("#banners")).to_be_empty()


def scored(me, step, drift=0.0, **options):
    loss = 2.4 + 5 * math.exp(-step / 900) + 0.08 * math.sin(step * 7) + drift
    metrics = {"loss": loss, "accuracy": 0.62 - loss / 14, "lr": 3e-4 * (1 + math.cos(step / 1500)) / 2}
    save(me, step, metrics=metrics, **options)


def test_a_job_with_a_rollback_an_outage_and_a_late_rank(serve_s3, proxy, cleanup, visit):
    nodes = [serve_s3("--buffer-size", "128Mi") for _ in range(2)]
    with nodes[0].client("ablation-no-warmup") as other:
        other.save(800, weights(1))

    def train(steps, drift):
        ranks = cleanup.enter_context(contextlib.closing(Ranks([nodes[0], nodes[0], nodes[1], nodes[1]])))
        ranks(restore)
        for step in steps:
            ranks(scored, step, drift(step), tags={600: ["warmed-up"], 2800: ["release-1"]}.get(step, []))
            ranks(wait, step)
        return ranks

    train(range(200, 2401, 200), lambda step: max(0, step - 1600) / 400)(close)
    nodes[0].client().rollback(1600)
    ranks = train(range(1800, 3401, 200), lambda step: 0)
    outage = proxy.outage()
    ranks(scored, 3600)
    ranks(wait, 3600, "buffered")
    for rank in ranks[:3]:
        rank(scored, 3800)

    page = visit(nodes[0], "#run=run")
    expect(page.locator("#summary")).to_contain_text("Step 3,800 waits for rank 3")
    expect(page.locator("#ranks tbody tr").first).to_contain_text("3 holding up")
    expect(fact(page, "cost")).to_contain_text("It would resume from step 3,400, at least 400 steps back.")
    expect(fact(page, "risk")).to_contain_text("2 checkpoints")
    expect(page.locator("#banners")).to_contain_text("503 ServiceUnavailable")
    for kind, count in {"durable.abandoned": 4, "durable": 21, "buffered": 1, "incomplete": 1}.items():
        expect(page.locator(f"#timeline .plot .mark.{kind}")).to_have_count(count)
    for label in ("release-1", "rolled back"):
        expect(page.locator("#timeline text", has_text=label)).to_be_visible()
    expect(page.locator("#metrics figure")).to_have_count(3)
    picture(page, "outage")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 400, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")
    picture(page, "phone")

    outage.lift()
    expect(fact(page, "risk")).to_contain_text("1 checkpoint")
    expect(fact(page, "store")).to_contain_text(re.compile("HealthyLast error.*503"))
    page.emulate_media(color_scheme="light")
    page.set_viewport_size({"width": 1360, "height": 900})
    hold = proxy.hold()
    ranks[3](scored, 3800)
    ranks[0](scored, 4000)
    expect(page.locator("#summary")).to_contain_text("Step 4,000 waits for ranks 1, 2, and 3")
    expect(page.locator("#timeline .plot .mark.durable")).to_have_count(22)
    picture(page, "dashboard", clip={"x": 0, "y": 0, "width": 1360, "height": 820})
    fact(page, "store").locator("summary").click()
    ranks[1](scored, 4000)
    expect(page.locator("#summary")).to_contain_text("Step 4,000 waits for ranks 2 and 3")
    expect(fact(page, "store").locator("details")).to_have_attribute("open", "")
    hold.lift()


def test_markup_stays_text(serve_s3, proxy, visit):
    sidecar = serve_s3()
    ckpt = sidecar.client(MARKUP)
    ckpt.save(1, weights(1), tags=[MARKUP], metrics={MARKUP: 1, "__proto__": 1e308, "constructor": -1e308}).wait()
    refusal = proxy.inject("^PUT", (403, "&lt;img src=x onerror=window.ran=1&gt;"))
    ckpt.save(2, weights(2))
    page = visit(sidecar)
    for where in ("#runs b", "#summary h3", "#checkpoints .tag"):
        expect(page.locator(where)).to_have_text(MARKUP)
    expect(page.locator("#metrics figcaption b")).to_have_text([MARKUP, "__proto__", "constructor"])
    expect(page.locator("#banners")).to_contain_text("<img src=x onerror=window.ran=1>")
    page.locator("#runs a").click()
    page.reload()
    expect(page.locator("#summary h3")).to_have_text(MARKUP)
    assert (page.locator("img").count(), page.evaluate("window.ran")) == (1, None)
    refusal.lift()


def test_the_token_is_asked_for(serve, visit):
    page = visit(serve(env={"CKPTD_TOKEN": "open-sesame"}))
    expect(page.locator("#login")).to_be_visible()
    expect(page.locator("#refused")).to_be_hidden()
    for token, outcome in (("wrong é", "#refused"), (" open-sesame ", "#tiles")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator(outcome)).to_be_visible()
    page.reload()
    expect(page.locator("#summary")).to_contain_text("No runs yet")
    assert page.context.cookies() == []


def test_a_store_alone(serve, cleanup, visit):
    sidecar = serve()
    for name, steps in (("alpha", 520), ("beta", 1), ("gamma", 1)):
        with sidecar.client(name) as ckpt:
            for step in range(steps):
                ckpt.save(step, {"step": step}, metrics={"loss": 1 / (1 + step)})
    sidecar.kill()
    assert cli("rollback", "gamma", "0", "--yes", "--store", sidecar.store).returncode == 0
    for copy in sidecar.run_folder("gamma").glob("attempts/*-r*"):
        flip(copy)
    page = visit(cleanup.enter_context(contextlib.closing(Dashboard(sidecar.store))).start())
    expect(page.locator("#runs a")).to_have_text(
        [re.compile(text) for text in ("alphastep 519", "beta", "can't be read")]
    )
    expect(page.locator("#summary h3")).to_have_text("beta")
    expect(fact(page, "buffer")).to_have_count(0)
    page.get_by_label("Filter by name").fill("ALP")
    expect(page.locator("#runs a")).to_have_count(1)
    page.locator("#runs a").click()
    expect(page.locator("#checkpoints h2")).to_have_text("The newest 500 of 520 checkpoints")
    page.get_by_role("button", name="Load older").click()
    expect(page.locator("#checkpoints tbody tr")).to_have_count(520)
    picture(page, "store")
    page.evaluate("location.hash = 'run=typo'")
    expect(page.locator("#summary")).to_contain_text("there is no run 'typo'")


def test_a_store_that_refuses(serve_s3, proxy, visit):
    refusal = proxy.refuse()
    page = visit(serve_s3())
    expect(page.locator("#summary")).to_contain_text(re.compile("The runs can't be listed.*403 AccessDenied"))
    picture(page, "refused")
    refusal.lift()
    expect(page.locator("#summary")).to_contain_text("No runs yet")


def test_another_page_can_neither_read_nor_frame_a_loopback_sidecar(serve, browser, moto):
    sidecar = serve()
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{moto.env['AWS_ENDPOINT_URL']}/moto-api/data.json")
        script = "([url, mode]) => fetch(url, {mode}).then(() => 'read', () => 'blocked')"
        assert page.evaluate(script, [page.url, "cors"]) == "read"
        for mode in ("cors", "no-cors"):
            assert page.evaluate(script, [f"{sidecar.url}/v1/runs", mode]) == "blocked"
        with page.expect_console_message(lambda said: "frame-ancestors" in said.text):
            page.evaluate(
                "src => document.body.append(Object.assign(document.createElement('iframe'), {src}))", sidecar.url
            )
