"""The dashboard in headless Chromium. With CKPTD_TEST_SCREENSHOTS set to a folder, the tests leave pictures there."""

import contextlib
import json
import math
import re
import shlex
import shutil

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

import ckptd
from support.browser import PHONE, WIDE, assert_readable, choose, fact, picture, press, sign_in, steps_in_table
from support.cluster import Ranks, close, restore, save, wait
from support.processes import Dashboard, cli, eventually, flip, free_port
from support.states import assert_same, weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

MARKUP = '<img src=x onerror="window.ran=1"><b>&amp;'
TOKENS = {"CKPTD_TOKEN": "open-sesame", "CKPTD_READ_TOKEN": "only-looking"}


def test_from_locked_to_empty_to_live_to_offline_and_back(serve, visit):
    sidecar = serve("--http", f"127.0.0.1:{free_port()}", env=TOKENS)
    page = visit(sidecar)
    for token, is_refused in (("wrong é", False), (" open-sesame ", True)):
        expect(page.get_by_label("Token")).to_be_focused()
        expect(page.locator("#refused")).to_be_visible(visible=is_refused)
        sign_in(page, token)
    expect(page.locator("#tiles")).to_be_visible()
    page.reload()
    expect(page.locator("#summary")).to_contain_text(re.compile(f"No runs yet.*ADDRESS={sidecar.address}", re.DOTALL))
    assert page.context.cookies() == []
    picture(page, "empty")
    snippet = page.locator("#summary pre").inner_text().replace("...", TOKENS["CKPTD_TOKEN"])
    exec(snippet, {"model": torch.nn.Linear(1, 1)})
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


def test_each_tier_has_a_tile(serve_s3, proxy, visit, tmp_path):
    sidecar = serve_s3("--buffer-size", "4Mi", "--spill-dir", tmp_path / "spill", "--spill-size", "10Mi")
    page, hold = visit(sidecar), proxy.hold(r"^PUT .*/data/(?!.*\.pack)")
    expect(fact(page, "spill")).to_contain_text("0% busy")
    expect(fact(page, "through")).to_have_count(0)
    for step, megabytes in enumerate((1, 5, 12)):
        sidecar.client(f"run-{step}").save(step, weights(step, megabytes))
    expect(fact(page, "spill")).to_contain_text(re.compile(r"5\d% busy.* of 10.0 MiB allocated. 1 shard so far"))
    expect(fact(page, "through")).to_contain_text("100% stored12.0 MiB of run-2 step 2. 1 shard so far")
    picture(page, "tiers")
    assert_readable(page)
    hold.lift()
    expect(fact(page, "through")).to_contain_text("Idle")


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
    expect(fact(follower, "resume")).to_contain_text("Step 3,600It is only in the buffer.")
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
    expect(page.locator("#details")).to_contain_text(f"constructor/{MARKUP}{json.dumps(MARKUP)}")
    assert shlex.split(page.locator("#export").inner_text())[-3] == MARKUP
    assert (page.locator("img").count(), page.evaluate("window.ran")) == (1, None)
    refusal.lift()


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
    page.go_back()
    expect(page.locator("#summary h3")).to_have_text("alpha")
    page.evaluate("location.hash = 'run=typo'")
    expect(page.locator("#summary")).to_contain_text("There is no run 'typo'")


def heights(chart):
    return [float(point.split(",")[1]) for point in chart.locator("polyline").get_attribute("points").split()]


def test_a_long_run_is_drawn_whole_and_can_be_zoomed_sorted_and_filtered(serve, fast_folder, visit):
    sidecar, tags = serve(store=fast_folder), {3: "smoke-test", 700: "paper", 705: "paper-v2", 1000: "release"}
    with sidecar.client("other") as ckpt:
        for step in range(30):
            ckpt.save(step, {}, metrics={"loss": step})
    # Its rows take more than one request.
    for steps, options in ((range(1049), {}), ([1049], {"keep_best": ckptd.Best("loss"), "keep_every": 1})):
        with sidecar.client(**options) as ckpt:
            ckpt.restore({})
            for step in steps:
                metrics = {"loss": 1e12 if step == 37 else 1 + abs(step - 412) / 50, "tokens": 123461 + 1049 - step}
                metrics |= {f"eval/task-{number:02}": math.sin(step / 99 + number) for number in range(12)}
                state = {"weight": torch.tensor([math.nan if step == 90 else 0.0])}
                ckpt.save(step, state, metrics=metrics, tags=[tags[step]] if step in tags else [])
    page = visit(sidecar, "#run=run&checkpoint=best")
    expect(page.locator("#checkpoint-title")).to_have_text("Step 412 of run")
    press(page, "Close")
    expect(page.locator("#row-count")).to_have_text("1,050 checkpoints")
    expect(page.locator("#timeline .label")).to_have_text(["latest", "best", *reversed(tags.values())])
    expect(page.locator("#timeline .plot .suspect")).to_have_text(re.compile("Step 90: .*weight has NaN", re.DOTALL))

    # The spike is the top of the axis and of the curve, and flattens the rest unless the scale is logarithmic.
    loss = page.locator("#charts figure").first
    expect(loss).to_contain_text(re.compile(r"^loss 13\.74 .*1\.00e\+12"))
    assert sorted({round(height) for height in heights(loss)}) == [10, 108]
    page.get_by_label("Log scale").check()
    expect(loss.locator("polyline")).to_have_attribute("points", re.compile(r",98\.7\d*$"))
    picture(page, "long")
    page.get_by_label("Log scale").uncheck()
    box = loss.locator("svg").bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 50)
    page.mouse.up()
    expect(page.get_by_label("Zoom to steps")).to_have_value(re.compile(r"^2\d\d-7\d\d$"))
    expect(loss).not_to_contain_text("e+12")
    assert len({round(height) for height in heights(loss)}) > 90
    picture(page, "zoomed")
    page.get_by_label("Zoom to steps").fill("5000-")
    expect(loss).to_contain_text("no value in these steps")
    press(page, "Show all steps")
    expect(loss).to_contain_text("e+12")

    expect(page.locator("#charts figure")).to_have_count(12)
    press(page, "Show all 14")
    expect(page.locator("#charts figcaption").last).to_have_text("tokens 123,461")
    page.get_by_label("Filter metrics").fill("LOSS")
    expect(page.locator("#rows th")).to_have_text(["Step", "Stage", "Tags", "loss", "Saved", "Size", "Added"])
    for first in ("412", "37"):
        press(page, "loss")
        expect(steps_in_table(page).first).to_have_text(first)
    press(page, "Step")
    for typed, found in {"1,000": ["1,000"], "10 - 12": ["10", "11", "12"], "Paper": ["700", "705"], "x": []}.items():
        page.get_by_label("Filter checkpoints").fill(typed)
        expect(steps_in_table(page)).to_have_text(found)
    page.get_by_label("Filter checkpoints").fill("")
    page.get_by_label("Kind of checkpoint").select_option("Suspect")
    expect(steps_in_table(page)).to_have_text(["90"])
    page.get_by_label("Kind of checkpoint").select_option("On the line")
    page.locator("#rows").get_by_role("button", name="Show more").click()
    expect(steps_in_table(page)).to_have_count(400)

    # None of that carries over to the next run.
    page.get_by_label("Filter checkpoints").fill("100-")
    page.get_by_label("Zoom to steps").fill("100-")
    page.locator("#rows .scroll").evaluate("table => table.scrollTop = 200")
    page.locator("#runs a", has_text="other").click()
    expect(steps_in_table(page)).to_have_text([str(step) for step in reversed(range(30))])
    expect(page.locator("#charts figcaption")).to_have_text("loss 29")
    assert page.locator("#rows .scroll").evaluate("table => table.scrollTop") == 0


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


def test_a_latest_commit_that_is_damaged_and_runs_that_are_removed(serve_s3, s3, visit):
    sidecar = serve_s3()
    with sidecar.client() as ckpt:
        last = [ckpt.save(step, weights(step)).wait() for step in (1, 2)][-1]
    page = visit(sidecar.restart(wipe=True))
    expect(fact(page, "resume")).to_contain_text("Step 2")
    s3.client.put_object(Bucket=sidecar.store.split("/")[2], Key=f"runs/run/commits/{last.id}.json", Body=b"{")
    expect(fact(page, "resume")).to_contain_text("Step 1")
    expect(page.locator("#summary")).to_contain_text("Step 2 is damaged")
    expect(page.locator("#rows tbody tr").first).to_contain_text("2damaged")
    expect(page.locator("#runs a")).to_contain_text("damagedstep 1")
    picture(page, "damaged")

    sidecar.client("live").save(1, {}).wait()
    for name in ("run", "live"):
        assert cli("rm", name, "--force", "--yes", "--store", sidecar.store, env=sidecar.env).returncode == 0
    expect(page.locator("#summary")).to_have_text(re.compile("^runThere is no run"))
    expect(page.locator("#checkpoints")).to_be_hidden()
    expect(page.locator("#runs b")).to_have_text(["live"])
    page.locator("#runs a").click()
    expect(page.locator("#summary")).to_contain_text(re.compile("nothing to resume from.*no longer in"))


def fail(me):
    with contextlib.suppress(ZeroDivisionError), me.ckpt:
        1 / 0  # noqa: B018


def resume(me):
    me.ckpt.restore({})


def state_of(page):
    return page.locator("#summary .title .pill").first


def test_the_ends_of_jobs_on_two_nodes_outlast_outages_and_restarts(serve_s3, proxy, cleanup, visit):
    flags, env = ("--waits", "listing=2s,probe=1s"), {"CKPTD_STORE_TRIES": "1"}
    nodes = [serve_s3("--http", f"127.0.0.1:{free_port()}", *flags, env=env) for _ in range(2)]
    ranks = cleanup.enter_context(contextlib.closing(Ranks(nodes)))
    ranks.reach(1)
    pages = [visit(node, "#run=run") for node in nodes]
    with nodes[0].client() as evaluator:
        evaluator.restore({})
    for page in pages:
        expect(state_of(page)).to_have_text("training")

    outage = proxy.outage("")
    ranks[1](fail)
    ranks.close()
    nodes[0].restart(wipe=True)
    nodes[1].restart()
    page = pages[0]
    page.reload()
    expect(page.locator("#banners")).to_contain_text("no job can resume until the store answers")
    expect(state_of(page)).to_have_text("unknown")
    picture(page, "restarted-in-outage")
    outage.lift()
    for page in pages:
        expect(page.locator("#summary")).to_contain_text(re.compile("crashed on rank 1 at .*: ZeroDivisionError"))
        expect(page.locator("#runs a")).to_have_text(re.compile("runcrashed.*ZeroDivisionError: division by"))
    picture(page, "crashed")

    # The ranks are those of the job that has resumed, even before it saves.
    ranks = cleanup.enter_context(contextlib.closing(Ranks(nodes[:1])))
    ranks(resume)
    expect(state_of(pages[0])).to_have_text("training")
    expect(pages[0].locator("#ranks tbody tr")).to_have_count(1)
    expect(pages[0].locator("#ranks")).not_to_contain_text("not connected")
    nodes[0].restart()
    ranks.reach(2)
    outage = proxy.outage("")
    ranks.close()
    expect(state_of(pages[0])).to_have_text("vanished")
    nodes[0].restart()
    pages[0].reload()
    expect(fact(pages[0], "durable")).to_contain_text("Unknown")
    picture(pages[0], "vanished-in-outage")
    outage.lift()
    for page in pages:
        expect(page.locator("#summary")).to_contain_text(re.compile("^runvanished.*Step 2.*went without closing"))


def test_a_store_that_cannot_be_written_or_read_and_a_crash_before_the_first_save(serve_s3, proxy, visit):
    refusal = proxy.refuse()
    sidecar = serve_s3("--waits", "probe=1s")
    page = visit(sidecar)
    expect(page.locator("#summary")).to_contain_text(re.compile("The runs can't be listed.*403 AccessDenied"))
    picture(page, "refused")
    refusal.lift()
    expect(page.locator("#summary")).to_contain_text("No runs yet")

    ckpt, refusal = sidecar.client(), proxy.refuse("^PUT")
    ckpt.save(1, {})
    expect(page.locator("#banners")).to_contain_text(re.compile("403 AccessDenied.*A job can still resume"))
    picture(page, "unwritable")
    refusal.lift()
    with contextlib.suppress(RuntimeError), sidecar.client("new") as new:
        new.restore({})
        raise RuntimeError("no data")
    expect(page.locator("#runs a").last).to_have_text("newcrashednothing saved yetRuntimeError: no data")


def test_a_folder_that_is_moved_away_under_a_job(serve, tmp_path, visit):
    sidecar = serve("--waits", "probe=1s", env={"CKPTD_STORE_TRIES": "1"})
    ckpt = sidecar.client()
    ckpt.save(1, {}).wait()
    page = visit(sidecar)
    expect(steps_in_table(page)).to_have_count(1)
    shutil.move(sidecar.store, tmp_path / "moved")
    ckpt.save(2, {})
    eventually(lambda: sidecar.get("/v1/status")["attempts"][0]["error"])
    expect(page.locator("#banners")).to_contain_text(re.compile("is gone.*would begin from nothing"))
    expect(page.locator("#summary .title")).to_contain_text("last known")
    expect(fact(page, "resume")).to_contain_text("With the store back")
    picture(page, "moved-folder")
    assert not sidecar.run_folder("").exists()
    shutil.move(tmp_path / "moved", sidecar.store)
    expect(page.locator("#banners")).to_be_empty()
    expect(fact(page, "durable")).to_contain_text("Step 2")


def test_a_checkpoints_panel_for_a_reader(serve, visit, monkeypatch):
    monkeypatch.setenv("CKPTD_TOKEN", TOKENS["CKPTD_TOKEN"])
    sidecar = serve(env=TOKENS)
    ckpt, metadata = sidecar.client(), {"data": {"seed": 2**63 - 1}, "note": ""}
    for step in (20, 30):
        state = {"model": {"w": weights(step)["w"]}, "optimizer": {"exp_avg": torch.ones(4) / (30 - step)}}
        tags, metrics = ["release"] * (step == 20), {"loss": 0.123456789 + 1 / step}
        ckpt.save(step, state, tags=tags, metrics=metrics, metadata=metadata).wait()
    page = visit(sidecar, token=TOKENS["CKPTD_READ_TOKEN"])
    expect(page.locator("#summary")).to_contain_text(re.compile("30 is suspect: opt.*healthy checkpoint is step 20"))
    expect(page.locator("#timeline .chip")).to_have_text(["latest: 30, suspect", "healthy, release: 20"])
    choose(page, 30)
    details, exact = page.locator("#details"), repr(0.123456789 + 1 / 30)
    for shown in (ckpt.get(30).id, "exp_avg has Inf", f"data/seed{2**63 - 1}", 'note""', exact, "the read-only token"):
        expect(details).to_contain_text(shown)
    expect(details.locator(".actions")).to_have_count(0)
    keys = ["model/wfloat32[262144]1.0 MiB", "optimizer/exp_avgfloat32[4]16 B"]
    expect(page.locator("#keys tbody tr")).to_have_text(keys)
    picture(page, "reader", full_page=False)
    page.get_by_label("Filter keys").fill("optim")
    expect(page.locator("#keys tbody tr")).to_have_text(keys[1:])
    press(page, "Close")
    expect(page).to_have_url(f"{sidecar.url}/#run=run")
    page.go_back()
    expect(details).to_be_visible()
    page.evaluate("location.hash = 'run=run&checkpoint=typo'")
    expect(details).to_contain_text("has no tag 'typo'")
    press(page, "Close")

    ckpt.untag("release")
    ckpt.delete(20)
    expect(page.locator("#summary")).to_contain_text("No healthy checkpoint is known")
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_focused()


@pytest.mark.parametrize("any_store", ["folder", "minio", "gcs", "azurite"], indirect=True)
def test_a_checkpoint_is_exported_tagged_marked_and_rolled_back_to(
    any_store, serve, embedded, visit, tmp_path, monkeypatch
):
    monkeypatch.setenv("CKPTD_TOKEN", TOKENS["CKPTD_TOKEN"])
    sidecar = serve(store=embedded(any_store[0]), env=any_store[1] | TOKENS)
    ckpt, state = sidecar.client("my run"), {"actor": torch.nn.Linear(2, 1), "critic": torch.nn.Linear(3, 1)}
    for step in (10, 20, 30):
        ckpt.save(step, state, tags={20: ["release"], 30: ["later"]}.get(step, [])).wait()
    page = visit(sidecar, "#checkpoint=10", token=TOKENS["CKPTD_TOKEN"])
    details, question = page.locator("#details"), page.locator("#confirm")
    _, *words = shlex.split(page.locator("#export").inner_text())
    done = cli(*words, cwd=tmp_path, env=any_store[1])
    assert done.returncode == 0, done.stderr
    assert words[-1].startswith("my-run-step-10-")
    for name, module in state.items():
        exported = load_file(tmp_path / words[-1] / name / "model.safetensors")
        assert_same(exported["weight"], module.weight.detach())

    press(page, "Tag…")
    page.get_by_label("Name", exact=True).fill("best")
    expect(page.locator("#confirm-error")).to_contain_text("'best'")
    page.get_by_label("Name", exact=True).fill("release")
    expect(question).to_contain_text("The tag 'release' leaves step 20.")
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

    press(page, "Roll back to this…")
    expect(question).to_contain_text(re.compile("job that is training on.*abandons 2 checkpoints: steps 20 and 30"))
    picture(page, "rollback", full_page=False)
    ckpt.save(40, state).wait()
    press(page, "Roll back")
    expect(question).to_contain_text(re.compile("however many the job saves.*The run has moved", re.DOTALL))
    picture(page, "moved", full_page=False)
    assert ckpt.get().step == 40
    press(page, "Roll back")
    expect(page.locator("#rows tr.abandoned")).to_have_count(3)
    with pytest.raises(ckptd.Fenced):
        ckpt.save(50, state).wait()
    press(page, "Close")
    expect(page.locator("#timeline .chip.abandoned")).to_have_text("later: 30, abandoned")
    expect(page.locator("#summary")).to_contain_text(re.compile("resume fromStep 10.*was rolled back"))
    expect(page.locator("#run")).not_to_contain_text(re.compile("fenced by", re.IGNORECASE))
    picture(page, "rolled-back")


def test_a_change_that_is_overtaken_or_cancelled_is_not_made(serve_s3, proxy, visit, monkeypatch):
    monkeypatch.setenv("CKPTD_TOKEN", TOKENS["CKPTD_TOKEN"])
    sidecar = serve_s3(env=TOKENS)
    ckpt = sidecar.client(keep_last=2)
    for step in (1, 2, 3):
        ckpt.save(step, weights(step), tags=["release"] * (step == 1)).wait()
    page = visit(sidecar, "#run=run&checkpoint=release", token=TOKENS["CKPTD_TOKEN"])
    question = page.locator("#confirm")
    press(page, "Remove tag release…")
    expect(question).to_contain_text("retention's next pass will delete it, for good")
    ckpt.tag("kept", 1)
    ckpt.tag("release", 2)
    press(page, "Remove")
    expect(question).to_contain_text("The tag 'release' is no longer on step 1")
    assert ckpt.get("release").step == 2
    press(page, "Cancel")

    hold = proxy.hold()
    saves = [ckpt.save(step, weights(step)) for step in (4, 5)]
    saves[-1].wait("buffered")
    page.evaluate("location.hash = 'run=run&checkpoint=4'")
    expect(page.locator("#checkpoint-title")).to_have_text("Step 4 of run")
    press(page, "Roll back to this…")
    with page.expect_response(re.compile("prepare")):
        press(page, "Roll back")
        expect(question).to_contain_text("Working…")
        press(page, "Cancel")
        hold.lift()
    saves[-1].wait()
    expect(page.locator("#rows tbody tr").first).to_contain_text("5durablelatest")
    assert [attempt["rollback"] for attempt in sidecar.get("/v1/runs/run/attempts")] == [False]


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

    def tab_to(locator, most=40):
        expect(locator).to_be_visible()
        for _ in range(most):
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
    # The list is one stop, whatever its length.
    tab_to(page.locator("#timeline .chip"), most=3)
    for key in ("Shift+Tab", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#summary h3")).to_have_text("other-6")
    expect(page.locator("#summary")).to_be_focused()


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
