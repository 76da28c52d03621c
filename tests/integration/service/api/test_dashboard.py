"""The dashboard in headless Chromium. With CKPTD_TEST_SCREENSHOTS set to a folder, the tests leave pictures there."""

import contextlib
import math
import re
import shlex
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import load_file

import ckptd
from support import forge
from support.browser import assert_readable, choose, fact, picture, press, sign_in, steps_in_table
from support.cluster import Ranks, close, restore, save, wait
from support.processes import Dashboard, cli, flip, free_port, need
from support.states import assert_same, weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
expect.set_options(timeout=60_000)

MARKUP = '<img src=x onerror="window.ran=1"><b>&amp;'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
TOKENS = {"CKPTD_TOKEN": "open-sesame", "CKPTD_READ_TOKEN": "only-looking"}
WIDE, PHONE = {"width": 1360, "height": 900}, {"width": 390, "height": 740}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a sidecar's page. No script may fail, and nothing may be loaded from elsewhere."""
    faults = []
    with browser.new_context(viewport=WIDE) as context:
        context.set_default_timeout(60_000)

        def open_page(sidecar, fragment="", token=None):
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
            page.on("request", lambda request: request.url.startswith(sidecar.url) or faults.append(request.url))
            page.on("response", lambda reply: reply.status == 500 and faults.append(reply.url))
            page.goto(sidecar.url + fragment)
            if token:
                sign_in(page, token)
            return page

        yield open_page
    assert faults == []


@pytest.fixture(params=["folder", "s3"])
def start(request):
    """Starts sidecars on one store of either kind."""
    return request.getfixturevalue("serve" if request.param == "folder" else "serve_s3")


def test_from_empty_to_live_to_offline_and_back(serve, visit):
    sidecar = serve("--http", f"127.0.0.1:{free_port()}")
    page = visit(sidecar)
    expect(page.locator("#summary")).to_contain_text("No runs yet")
    picture(page, "empty")
    expect(page.locator("#summary")).to_contain_text(f"CKPTD_ADDRESS={sidecar.address}")
    exec(page.locator("#summary pre").inner_text(), {"model": torch.nn.Linear(1, 1)})
    expect(page.locator("#summary .title")).to_have_text("my-runclosed")
    page.goto(f"{sidecar.url}#run=run")
    ckpt = sidecar.client()
    ckpt.restore({})
    ckpt.save(7, weights(1), metrics={"loss": 0.5}).wait()
    expect(fact(page, "durable")).to_contain_text(re.compile(r"\d+ s agoStep 7"))
    expect(fact(page, "flush")).to_contain_text("1.0 MiB uploaded")
    ckpt.save(8, weights(2), metrics={"loss": math.nan}).wait()
    expect(page.locator("#metrics figcaption")).to_have_text("loss NaN (1 not finite)")
    expect(page.locator("#timeline .plot .mark.durable")).to_have_count(2)
    sidecar.kill()
    expect(page.locator("#banners")).to_contain_text("The sidecar can't be reached")
    picture(page, "offline")
    assert_readable(page)
    sidecar.start()
    expect(page.locator("#banners")).to_be_empty()


def scored(me, step, drift=0.0, **options):
    loss = 2.4 + 5 * math.exp(-step / 900) + 0.08 * math.sin(step * 7) + drift
    metrics = {"loss": loss, "accuracy": 0.62 - loss / 14, "lr": 3e-4 * (1 + math.cos(step / 1500)) / 2}
    save(me, step, metrics=metrics, **options)


def test_a_job_with_a_rollback_an_outage_and_a_late_rank(serve_s3, proxy, cleanup, visit):
    nodes = [serve_s3("--buffer-size", "128Mi", "--node-name", f"node-{name}") for name in "ab"]
    with nodes[0].client("ablation-no-warmup") as other:
        other.save(800, weights(1))
    with contextlib.suppress(RuntimeError), nodes[0].client("long-context") as other:
        other.save(150, weights(1))
        raise RuntimeError("out of memory")

    def train(steps, drift):
        job = Ranks([nodes[0], nodes[0], nodes[1], nodes[1]], keep_best=ckptd.Best("loss"), keep_every=200)
        ranks = cleanup.enter_context(contextlib.closing(job))
        ranks(restore)
        for step in steps:
            ranks(scored, step, drift(step), tags={600: ["warmed-up"], 2800: ["release-1"]}.get(step, []))
            ranks(wait, step)
        return ranks

    train(range(200, 2401, 200), lambda step: max(0, step - 1600) / 400)(close)
    nodes[0].client().mark(2400, "suspect", "the loss is rising")
    nodes[0].client().rollback(1600)
    ranks = train(range(1800, 3401, 200), lambda step: 0)
    outage = proxy.outage()
    ranks(scored, 3600)
    ranks(wait, 3600, "buffered")
    for rank in ranks[:3]:
        rank(scored, 3800)

    page = visit(nodes[0], "#run=run")
    expect(page.locator("#summary")).to_contain_text("Step 3,800 waits for rank 3 (node-b)")
    expect(page.locator("#ranks tbody tr").first).to_contain_text("3 holding up")
    expect(fact(page, "cost")).to_contain_text("It would resume from step 3,400, at least 400 steps back.")
    expect(fact(page, "risk")).to_contain_text("2 checkpoints")
    expect(page.locator("#banners")).to_contain_text("503 ServiceUnavailable")
    for kind, count in {"abandoned": 4, "suspect": 1, "durable": 20, "buffered": 1, "incomplete": 1}.items():
        expect(page.locator(f"#timeline .plot .mark.{kind}")).to_have_count(count)
    for label in ("release-1", "rolled back"):
        expect(page.locator("#timeline text", has_text=label)).to_be_visible()
    expect(page.locator("#metrics figure")).to_have_count(3)
    picture(page, "outage")
    page.emulate_media(color_scheme="dark")
    picture(page, "dark")
    assert_readable(page)
    follower = visit(nodes[1], "#run=run")
    expect(fact(follower, "cost")).to_contain_text("It would resume from step 3,400, at least 400 steps back.")
    expect(fact(follower, "resume")).to_contain_text("Step 3,600It is only in memory. No job can resume until")
    follower.close()
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    picture(page, "phone")

    outage.lift()
    expect(fact(page, "risk")).to_contain_text("1 checkpoint")
    expect(fact(page, "store")).to_contain_text(re.compile("HealthyLast error.*503"))
    page.set_viewport_size(WIDE)
    hold = proxy.hold()
    ranks[3](scored, 3800)
    ranks[0](scored, 4000)
    expect(page.locator("#summary")).to_contain_text("Step 4,000 waits for ranks 1, 2, and 3")
    expect(page.locator("#timeline .plot .mark.durable")).to_have_count(21)
    expect(steps_in_table(page).first).to_have_text("4,000")
    picture(page, "dashboard", clip={"x": 0, "y": 0, "width": 1360, "height": 1080})
    fact(page, "store").locator("summary").click()
    ranks[1](scored, 4000)
    expect(page.locator("#summary")).to_contain_text("Step 4,000 waits for ranks 2 and 3")
    expect(fact(page, "store").locator("details")).to_have_attribute("open", "")
    hold.lift()


def test_markup_stays_text(serve_s3, proxy, visit):
    sidecar = serve_s3()
    ckpt = sidecar.client(MARKUP)
    metrics = {MARKUP: 1, "__proto__": 1e308, "constructor": -1e308}
    ckpt.save(1, {MARKUP: 1}, tags=[MARKUP], metrics=metrics, metadata={"constructor": {MARKUP: MARKUP}}).wait()
    refusal = proxy.inject("^PUT", (403, "&lt;img src=x onerror=window.ran=1&gt;"))
    ckpt.save(2, weights(2))
    page = visit(sidecar)
    for where in ("#runs b", "#summary h3", "#rows .tag:not(.title-tag)"):
        expect(page.locator(where)).to_have_text(MARKUP)
    expect(page.locator("#metrics figcaption b")).to_have_text([MARKUP, "__proto__", "constructor"])
    expect(page.locator("#banners")).to_contain_text("<img src=x onerror=window.ran=1>")
    page.locator("#runs a").click()
    page.reload()
    expect(page.locator("#summary h3")).to_have_text(MARKUP)
    choose(page, 1)
    expect(page.locator("#keys td").first).to_have_text(MARKUP)
    expect(page.locator("#details")).to_contain_text(f"constructor/{MARKUP}{MARKUP}")
    assert shlex.split(page.locator("#export").inner_text())[4] == MARKUP
    assert (page.locator("img").count(), page.evaluate("window.ran")) == (1, None)
    refusal.lift()


def test_the_token_is_asked_for(serve, visit):
    page = visit(serve(env={"CKPTD_TOKEN": "open-sesame"}))
    expect(page.locator("#login")).to_be_visible()
    expect(page.locator("#refused")).to_be_hidden()
    for token, outcome in (("wrong é", "#refused"), (" open-sesame ", "#tiles")):
        sign_in(page, token)
        expect(page.locator(outcome)).to_be_visible()
    page.reload()
    expect(page.locator("#summary")).to_contain_text("No runs yet")
    assert page.context.cookies() == []


def test_a_store_alone(serve, cleanup, visit):
    sidecar = serve()
    for name in ("alpha", "beta", "gamma"):
        with sidecar.client(name) as ckpt:
            ckpt.save(0, {})
    sidecar.kill()
    assert cli("rollback", "alpha", "0", "--yes", "--store", sidecar.store).returncode == 0
    for copy in sidecar.run_folder("alpha").glob("attempts/*-r*"):
        flip(copy)
    page = visit(cleanup.enter_context(contextlib.closing(Dashboard(sidecar.store))).start())
    expect(page.locator("#runs a")).to_have_text([re.compile(text) for text in ("alpha.*can't be", "gamma", "beta")])
    expect(page.locator("#summary")).to_contain_text("A restore would fail: the lineage of run 'alpha' is broken")
    expect(fact(page, "buffer")).to_have_count(0)
    page.get_by_label("Filter by name").fill("BET")
    expect(page.locator("#runs a")).to_have_count(1)
    page.locator("#runs a").click()
    expect(page.locator("#row-count")).to_have_text("1 checkpoint")
    page.evaluate("location.hash = 'run=typo'")
    expect(page.locator("#summary")).to_contain_text("There is no run 'typo'")


def test_a_job_that_was_stopped_for_18_minutes(serve, visit):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ckpt.save(5, weights(5))
    sidecar.kill(wipe=True)
    forge.backdate(sidecar.run_folder("run"), 18 * 60)
    sidecar.start().client().restore(weights(0))
    page = visit(sidecar)
    expect(fact(page, "durable")).to_contain_text(re.compile(r"(1[89]|2\d) min ago"))
    expect(fact(page, "cost")).to_contain_text(re.compile(r"now(\d+ s|\d min) of workIt would resume from step 5\."))


def test_a_long_run_is_drawn_whole_and_its_table_sorts_and_filters(serve, fast_folder, visit):
    sidecar, tags = serve(store=fast_folder), {3: "smoke-test", 700: "paper", 705: "paper-v2", 1400: "release"}
    for steps, options in ((range(1499), {}), ([1499], {"keep_best": ckptd.Best("loss"), "keep_every": 1})):
        with sidecar.client(**options) as ckpt:
            ckpt.restore({})
            for step in steps:
                metrics = {"loss": 1 + abs(step - 412) / 500 + 4 * (step == 37), "tokens": 123461 + 1499 - step}
                metrics |= {f"eval/task-{number:02}": math.sin(step / 99 + number) for number in range(12)}
                state = {"weight": torch.tensor([math.nan if step == 90 else 0.0])}
                ckpt.save(step, state, metrics=metrics, tags=[tags[step]] if step in tags else [])
    page = visit(sidecar)
    expect(page.locator("#row-count")).to_have_text("1,500 checkpoints")
    expect(page.locator("#timeline .label")).to_have_text(["latest", "best", *reversed(tags.values())])
    expect(page.locator("#timeline .chip").nth(1)).to_have_text("best: 412")
    expect(page.locator("#timeline .plot .suspect")).to_have_text(re.compile("Step 90: .*weight has NaN", re.DOTALL))
    # The spike at step 37 is the top of the axis and of the curve.
    loss = page.locator("#charts figure").first
    expect(loss).to_contain_text(re.compile(r"^loss 3\.174 .*5\.75"))
    assert ",10 " in loss.locator("polyline").get_attribute("points")
    picture(page, "long")

    expect(page.locator("#charts figure")).to_have_count(12)
    press(page, "Show all 14")
    expect(page.locator("#charts figcaption").last).to_have_text("tokens 123,461")
    page.get_by_label("Filter metrics").fill("LOSS")
    expect(page.locator("#rows th")).to_have_text(["Step", "Stage", "Tags", "loss", "Saved", "Size", "Added"])
    for first in ("412", "37"):
        press(page, "loss")
        expect(steps_in_table(page).first).to_have_text(first)
    press(page, "Step")
    for typed, found in {"1,400": ["1,400"], "10 - 12": ["10", "11", "12"], "Paper": ["700", "705"], "x": []}.items():
        page.get_by_label("Filter checkpoints").fill(typed)
        expect(steps_in_table(page)).to_have_text(found)
    page.get_by_label("Filter checkpoints").fill("")
    page.get_by_label("Kind of checkpoint").select_option("Suspect")
    expect(steps_in_table(page)).to_have_text(["90"])
    page.get_by_label("Kind of checkpoint").select_option("All")
    for shown in (400, 1500):
        page.locator("#rows").get_by_role("button", name="Show more").click()
        expect(steps_in_table(page)).to_have_count(shown)


@pytest.mark.parametrize("fault", ["errors", "hangs"])
def test_an_outage_leaves_the_last_known_view_and_says_so(serve_s3, proxy, visit, fault):
    sidecar = serve_s3("--waits", "listing=2s,probe=1s", env={"CKPTD_STORE_TRIES": "1"})
    with sidecar.client("other") as other:
        other.save(77, {})
    with sidecar.client() as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {})
    ckpt = sidecar.client()
    ckpt.record(1, {"score": 0.25})
    ckpt.restore({}, 1)
    ckpt.save(2, {}).wait()
    page = visit(sidecar, "#run=other")
    expect(steps_in_table(page)).to_have_text(["77"])
    page.locator("#runs a", has_text="training").click()
    expect(page.locator("#charts figcaption")).to_have_text("score 0.25")

    outage = proxy.outage("") if fault == "errors" else proxy.hold("")
    ckpt.save(4, {})
    # A page that is opened only now has nothing but what the sidecar remembers.
    page.reload()
    expect(fact(page, "store")).to_contain_text("Failing for")
    expect(page.locator("#summary")).to_contain_text(re.compile("last known.*The store does not answer"))
    expect(steps_in_table(page)).to_have_text(["4", "2", "3", "2", "1"])
    expect(page.locator("#rows tr.abandoned")).to_have_count(2)
    expect(page.locator("#charts figcaption")).to_have_text("score 0.25")
    expect(page.locator("#runs")).to_contain_text(re.compile("last known list.*otherclosedstep 77"))
    picture(page, f"store-{fault}")
    page.locator("#runs a", has_text="other").click()
    expect(page.locator("#summary .title")).to_have_text("otherclosedlast known")
    expect(steps_in_table(page)).to_have_text(["77"])
    outage.lift()
    expect(page.locator("#summary .title")).to_have_text("otherclosed")
    expect(fact(page, "store")).to_contain_text("Healthy")


def test_a_damaged_latest_commit(start, s3, visit):
    sidecar = start()
    with sidecar.client() as ckpt:
        last = [ckpt.save(step, weights(step)).wait() for step in (1, 2)][-1]
    page = visit(sidecar.restart(wipe=True))
    expect(fact(page, "resume")).to_contain_text("Step 2")
    if bucket := re.match("s3://([^/]+)", sidecar.store):
        s3.client.put_object(Bucket=bucket[1], Key=f"runs/run/commits/{last.id}.json", Body=b"{")
    else:
        flip(sidecar.run_folder("run") / "commits" / f"{last.id}.json")
    expect(fact(page, "resume")).to_contain_text("Step 1")
    expect(page.locator("#summary")).to_contain_text("Step 2 is damaged")
    expect(page.locator("#rows tbody tr").first).to_contain_text("2damaged")
    expect(page.locator("#runs a")).to_contain_text("damagedstep 1")
    picture(page, "damaged")
    assert sidecar.client().restore(weights(0)).step == 1


def fail(me):
    with contextlib.suppress(ZeroDivisionError), me.ckpt:
        1 / 0  # noqa: B018


def test_a_job_of_two_nodes_crashes_and_is_then_killed(start, visit):
    nodes = [start() for _ in range(2)]
    with nodes[0].client("newer") as other, contextlib.closing(Ranks(nodes)) as ranks:
        ranks.reach(1)
        other.save(1, {})
        ranks[1](fail)
    for page in (pages := [visit(node, "#run=run") for node in nodes]):
        expect(page.locator("#summary")).to_contain_text(re.compile("crashed on rank 1 at .*: ZeroDivisionError"))
        expect(page.locator("#runs a").first).to_have_text(re.compile("runcrashed.*ZeroDivisionError: division by"))
    with contextlib.closing(Ranks(nodes)) as ranks:
        ranks(restore)
        ranks.reach(2)
    for page in pages:
        expect(page.locator("#summary")).to_contain_text(re.compile("^runvanished.*went without closing"))


def test_a_run_that_is_removed(start, visit):
    sidecar = start()
    with sidecar.client("finished") as ckpt:
        ckpt.save(1, {})
    sidecar.client().save(1, {}).wait()
    pages = {name: visit(sidecar, f"#run={name}") for name in ("finished", "run")}
    for name, page in pages.items():
        expect(fact(page, "resume")).to_contain_text("Step 1")
        assert cli("rm", name, "--force", "--yes", "--store", sidecar.store, env=sidecar.env).returncode == 0
    expect(pages["finished"].locator("#summary")).to_have_text(re.compile("^finishedThere is no run"))
    expect(pages["finished"].locator("#checkpoints")).to_be_hidden()
    expect(pages["run"].locator("#summary")).to_contain_text(re.compile("nothing to resume from.*no longer in"))
    expect(pages["run"].locator("#runs b")).to_have_text(["run"])


def test_a_folder_that_is_renamed(serve, tmp_path, visit):
    sidecar = serve()
    with sidecar.client() as ckpt:
        ckpt.save(1, {})
    page = visit(sidecar)
    expect(steps_in_table(page)).to_have_count(1)
    shutil.move(sidecar.store, tmp_path / "moved")
    expect(page.locator("#banners")).to_contain_text(f"folder {sidecar.store} is gone")
    expect(page.locator("#summary .title")).to_contain_text("last known")
    shutil.move(tmp_path / "moved", sidecar.store)
    expect(page.locator("#banners")).to_be_empty()


def test_a_checkpoint_is_shown_exported_tagged_marked_and_rolled_back_to(start, visit, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTD_TOKEN", TOKENS["CKPTD_TOKEN"])
    sidecar = start(env=TOKENS)
    ckpt = sidecar.client("my run")
    for step in (10, 20, 30):
        state = {"model": {"w": weights(step)["w"]}, "optimizer": {"exp_avg": torch.ones(4) / (30 - step)}}
        tags, metrics = ["release"] * (step == 20), {"loss": 0.123456789 + 1 / step}
        ckpt.save(step, state, tags=tags, metrics=metrics, metadata={"data": {"shard": step}}).wait()
    page = visit(sidecar, token=TOKENS["CKPTD_READ_TOKEN"])
    expect(page.locator("#summary")).to_contain_text(
        re.compile("Step 30 is suspect: opt.*healthy checkpoint is step 20")
    )
    expect(page.locator("#timeline .chip")).to_have_text(["latest: 30, suspect", "healthy, release: 20"])
    choose(page, 30)
    details, question = page.locator("#details"), page.locator("#confirm")
    for shown in (ckpt.get(30).id, "optimizer/exp_avg has Inf", "data/shard30", repr(0.123456789 + 1 / 30)):
        expect(details).to_contain_text(shown)
    keys = ["model/wfloat32[262144]1.0 MiB", "optimizer/exp_avgfloat32[4]16 B"]
    expect(page.locator("#keys tbody tr")).to_have_text(keys)
    expect(details).to_contain_text("This is the read-only token")
    expect(details.locator(".actions")).to_have_count(0)
    press(page, "Close")
    press(page, "Sign out")
    sign_in(page, TOKENS["CKPTD_TOKEN"])

    choose(page, 10)
    expect(details).to_contain_text(ckpt.get(10).id)
    page.reload()
    _, *words = shlex.split(page.locator("#export").inner_text())
    assert cli(*words, cwd=tmp_path, env=sidecar.env).returncode == 0
    assert_same(load_file(tmp_path / "step-10" / "model.safetensors")["w"], weights(10)["w"])
    press(page, "Tag…")
    for name, said in {"a/b": "has no slash", "best": "'best'"}.items():
        page.get_by_label("Name", exact=True).fill(name)
        press(page, "Tag")
        expect(page.locator("#confirm-error")).to_contain_text(said)
    page.get_by_label("Name", exact=True).fill("release")
    expect(question).to_contain_text("The tag moves here from step 20")
    press(page, "Tag")
    expect(details.locator(".tag")).to_have_text("release")
    assert ckpt.get("release").step == 10
    picture(page, "checkpoint", full_page=False)
    assert_readable(page)
    press(page, "Remove tag release…")
    press(page, "Remove")
    expect(details.locator(".tag")).to_have_count(0)
    for health in ("suspect", "ok"):
        press(page, f"Mark as {health}…")
        page.get_by_label("Reason").fill("I have looked")
        press(page, "Mark")
        expect(details).to_contain_text(f"{health}, as marked: I have looked")
        assert ckpt.get(10).health == health

    for answer, latest in (("Cancel", 30), ("Roll back", 10)):
        press(page, "Roll back to this…")
        expect(question).to_contain_text(re.compile("2 later checkpoints: steps 20 to 30.*A job is training this run"))
        picture(page, "rollback", full_page=False)
        press(page, answer)
        expect(question).to_be_hidden()
        assert ckpt.get().step == latest
    expect(page.locator("#rows tr.abandoned")).to_have_count(2)
    expect(fact(page, "resume")).to_contain_text("Step 10")
    with pytest.raises(ckptd.Fenced):
        ckpt.save(40, state).wait()


def test_a_phone_and_a_keyboard(serve, visit):
    sidecar = serve()
    for number in range(8):
        with sidecar.client(f"other-{number}") as ckpt:
            ckpt.save(1, {})
    ckpt = sidecar.client()
    ckpt.save(1, {}).wait()
    page = visit(sidecar)
    page.set_viewport_size(PHONE)
    for name in ("cost", "resume", "durable"):
        expect(fact(page, name)).to_be_in_viewport(ratio=1)

    def tab_to(locator):
        expect(locator).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("the keyboard does not reach it")

    first = steps_in_table(page).get_by_text("1", exact=True)
    tab_to(first)
    ckpt.save(2, {}).wait()
    expect(steps_in_table(page)).to_have_count(2)
    expect(first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    expect(page.locator("#details")).to_contain_text("Start it with CKPTD_TOKEN set")
    picture(page, "phone-checkpoint", full_page=False)
    ckpt.save(3, {}).wait()
    expect(steps_in_table(page)).to_have_count(3)
    page.keyboard.press("Escape")
    expect(first).to_be_focused()
    tab_to(page.locator("#chooser summary"))
    page.keyboard.press("Enter")
    tab_to(page.locator("#runs a", has_text="other-3"))
    page.keyboard.press("Enter")
    expect(page.locator("#summary h3")).to_have_text("other-3")
    expect(page.locator("#summary")).to_be_focused()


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
