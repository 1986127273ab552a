"""A page in headless Chromium, with its errors and requests noted."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@contextmanager
def new_page():
    """Yields an empty page, and the list of whatever goes wrong in it."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page, problems = browser.new_page(viewport={"width": 1400, "height": 1000}), []
        page.set_default_timeout(90_000)
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        local = ("file:", "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(local) or problems.append(sent.url))
        yield page, problems
        browser.close()


def settled(page):
    page.wait_for_function("() => document.body.ariaBusy === 'false'")


def visit(page, path):
    page.goto(path.resolve().as_uri())
    page.wait_for_selector("article.card:not(.waiting)")
    settled(page)


def shown(page, name):
    """A card, scrolled to and drawn."""
    card = page.locator(f"[id='panel-{name}']")
    card.scroll_into_view_if_needed()
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done, 30)))")
    page.wait_for_selector(f"[id='panel-{name}']:not(.waiting)")
    settled(page)
    return card


def cards(page):
    """Every card of the chosen run, in turn."""
    ids = page.eval_on_selector_all("article.card:not([hidden])", "(all) => all.map((c) => c.id)")
    return ((name[6:], shown(page, name[6:])) for name in ids)
