"""Finds, presses and judges the parts of the dashboard's page."""

import os
from pathlib import Path

WIDE, PHONE = {"width": 1360, "height": 900}, {"width": 390, "height": 740}

# The lowest contrast of any text that shows, as WCAG defines it, and that text.
CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (rgb) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, at) => {
    const value = rgb[at] / 255;
    return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const found = [];
  for (const element of document.body.querySelectorAll("*")) {
    const hasText = [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
    if (!hasText || !element.checkVisibility() || element.nodeName === "title") continue;
    const styles = [];
    for (let at = element; at; at = at.parentElement) styles.push(getComputedStyle(at));
    const back = styles.map((style) => channels(style.backgroundColor)).find((colour) => colour[3] !== 0);
    const opacity = styles.reduce((product, style) => product * style.opacity, 1);
    const ink = channels(element.ownerSVGElement ? styles[0].fill : styles[0].color);
    const [a, b] = [light(ink.map((value, at) => value * opacity + back[at] * (1 - opacity))), light(back)];
    found.push([Math.max(a, b) / Math.min(a, b), element.textContent]);
  }
  return found.sort((a, b) => a[0] - b[0])[0];
}"""


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def picture(page, name, **options):
    if folder := os.environ.get("CKPTD_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), **{"full_page": True} | options)


def fact(page, name):
    return page.locator(f"[data-fact={name}]")


def steps_in_table(page):
    return page.locator("#rows tbody [data-action=choose]")


def choose(page, step):
    steps_in_table(page).get_by_text(str(step), exact=True).first.click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def assert_readable(page):
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        ratio, text = page.evaluate(CONTRAST)
        assert ratio >= 4.5, (scheme, text)
