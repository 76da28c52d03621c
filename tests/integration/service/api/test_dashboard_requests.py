"""The dashboard's button that has a job save, and its link to the run that another has started from."""

import itertools

import pytest
from playwright.sync_api import expect

from support.browser import assert_readable, picture, press
from support.processes import eventually
from support.states import weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
BASE = "<b>base & more"


def test_a_save_on_request_in_a_run_that_has_started_from_another(serve, visit):
    sidecar, steps = serve(env={"CKPTD_TOKEN": "all", "CKPTD_READ_TOKEN": "look"}), itertools.count(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CKPTD_TOKEN", "all")
        sidecar.client(BASE).save(700, weights(1)).wait()
        (ckpt := sidecar.client()).restore(weights(2), run=BASE)
    ckpt.save(0, weights(2)).wait()
    page, button = visit(sidecar, "#run=run", "all"), {"role": "button", "name": "Save now…"}
    expect(page.locator("#summary")).to_contain_text(f"It started from step 700 of {BASE}.")
    expect(page.get_by_role(**button)).to_have_count(0)

    ckpt.should_save(0)
    press(page, button["name"])
    page.get_by_label("Tag (optional)").fill("latest")
    press(page, "Save")
    expect(page.locator("#request-outcome")).to_contain_text("is reserved")
    page.get_by_label("Tag (optional)").fill(" before upgrade ")
    press(page, "Save")
    step = eventually(lambda: ckpt.should_save(step := next(steps)) and step)
    ckpt.save(step, weights(3))
    expect(page.locator("#request-outcome")).to_have_text(f"Step {step:,} is durable.")
    assert ckpt.get("before upgrade").step == step
    picture(page, "request")
    assert_readable(page)
    page.locator("#request").get_by_role("button", name="Close").click()
    page.locator("#summary a").click()
    expect(page.locator("#checkpoint-title")).to_have_text(f"Step 700 of {BASE}")

    onlooker = visit(sidecar, "#run=run", "look")
    expect(onlooker.locator("#summary .title")).to_have_text("runtraining")
