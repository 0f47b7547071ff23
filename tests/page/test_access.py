"""Accessibility, small screens, embedding and weight."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.page.visitor import BLUE, FRANCE, PARIS, SKY, Visitor

ROOT = Path(__file__).parents[2]
AXE = ROOT / "node_modules/axe-core/axe.min.js"  # from `npm ci`
FINDINGS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .flatMap(({ id, nodes }) => nodes.map(node => `${id}: ${node.html} ${node.failureSummary}`))"""
SMALL_TARGETS = """[...document.querySelectorAll("button, select, textarea, summary, .switch, input:not(.switch *)")]
    .filter(node => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44)
    .map(node => node.outerHTML)"""
BLOCK_STORAGE = """
for (const name of ["localStorage", "sessionStorage", "indexedDB", "caches"])
    Object.defineProperty(window, name, { get() { throw new DOMException("blocked", "SecurityError"); } });
"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 320)])
def test_no_serious_axe_finding_and_no_sideways_scroll(visit, scheme, width):
    visitor = visit(color_scheme=scheme, reduced_motion="reduce", viewport={"width": width, "height": 900})
    page = visitor.page
    page.evaluate(AXE.read_text(encoding="utf-8"))

    def check():
        assert page.evaluate(FINDINGS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert width > 640 or page.evaluate(SMALL_TARGETS) == []

    expect(page.locator(".example").first).to_be_visible()
    check()
    visitor.ask(SKY)
    visitor.pick("Confidence")
    visitor.slot(6).click()
    check()
    page.locator("#open-settings").click()
    page.get_by_role("slider", name="Steps").fill("4")
    check()
    visitor.button("Reset").click()
    visitor.button("Done").click()
    visitor.fill(FRANCE, "The ___ of France is ___.")
    check()
    for view, field, typed in [("Extract", "Fields", "known: boolean"), ("Classify", "Labels", "yes, no")]:
        visitor.pick(view)
        check()
        visitor.submit(view, Text=FRANCE, **{field: typed})
        expect(visitor.button("Download result")).to_be_visible()
        expect(visitor.button("Send")).to_be_visible()
        check()
    visitor.pick("Race")
    visitor.send("x" * 100)
    expect(visitor.button("Replay")).to_be_visible()
    check()


def test_a_screen_reader_hears_the_answer_once_and_reduced_motion_stills_the_page(visit):
    visitor = visit(reduced_motion="reduce")
    assert visitor.page.evaluate("document.getAnimations().length") == 0
    visitor.page.evaluate("""() => {
        window.heard = [];
        window.moved = false;
        new MutationObserver(changes => {
            moved ||= document.getAnimations().length > 0;
            for (const { target, addedNodes } of changes)
                if (target.closest("[aria-live], [role=status], [role=alert]"))
                    heard.push(...[...addedNodes].map(node => node.textContent));
        }).observe(document.body, { subtree: true, childList: true });
    }""")
    visitor.ask(SKY)
    visitor.button("Play").click()
    expect(visitor.canvas).to_have_text(BLUE)
    heard = visitor.page.evaluate("heard")
    assert [text for text in heard if "sky" in text] == [BLUE]
    assert len(heard) <= 4
    assert not visitor.page.evaluate("moved")


def test_the_page_works_in_a_cross_site_frame_without_storage_or_clipboard(visit, relay):
    host = visit(relay.embedding_url, paced=True, refused=["clipboard"]).page
    host.context.add_init_script(BLOCK_STORAGE)
    host.reload()
    visitor = Visitor(host.frame_locator("iframe"))
    assert visitor.ask(FRANCE) == PARIS
    visitor.button("Copy answer").click()
    expect(visitor.turn.locator(".receipt textarea")).to_have_value(PARIS)


def test_done_stays_in_sight_on_a_phone(visit):
    visitor = visit(has_touch=True, is_mobile=True, viewport={"width": 320, "height": 480})
    visitor.page.locator("#open-settings").tap()
    visitor.page.get_by_role("radio", name="Off").scroll_into_view_if_needed()
    expect(visitor.page.get_by_role("radio", name="Careful")).not_to_be_in_viewport()
    expect(visitor.button("Done")).to_be_in_viewport(ratio=1)


def test_the_page_is_sent_in_under_90_kb_before_an_export(visitor):
    visitor.ask(FRANCE)
    entries = visitor.page.evaluate(
        "performance.getEntries().map(({ name, encodedBodySize }) => [name, encodedBodySize])"
    )
    sizes = {name: size for name, size in entries if size and "/api/" not in name}
    assert len(sizes) > 20 and not any("/export/" in name for name in sizes)
    assert 50_000 < sum(sizes.values()) < 90_000
