"""What a visitor can do on the page, in the page's own words."""

import json
from copy import copy
from itertools import pairwise
from pathlib import Path

from playwright.sync_api import expect

DATA = Path(__file__).parent / "data"
FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
SKY = "Why is the sky blue?"
BLUE = "The sky is blue because the air scatters blue light more than red light, so blue comes to you from all over."
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'

# Playwright drops some streamed bodies, so the page's fetch keeps a copy of each exchange.
# It also stands in for the server's draw of a seed, so that a test samples the same words every time.
RECORD_EXCHANGES = """
const send = fetch;
window.exchanges = [];
window.fetch = (url, options) => {
    const seeded = () => JSON.stringify({ seed: exchanges.length + 1, ...JSON.parse(options.body) });
    const response = send(url, url.endsWith("generate") ? { ...options, body: seeded() } : options);
    const copy = () => response.then(reply => reply.clone().text()).catch(() => "");
    if (options?.body) exchanges.push({ request: options.body, reply: copy() });
    return response;
};
"""
SELECT = """(canvas, offsets) => {
    const walker = document.createTreeWalker(canvas, NodeFilter.SHOW_TEXT), places = [];
    for (let node, seen = 0; (node = walker.nextNode()); seen += node.length)
        for (const [end, offset] of offsets.entries())
            if (offset >= seen && offset <= seen + node.length) places[end] = [node, offset - seen];
    getSelection().setBaseAndExtent(...places.flat());
}"""


class Visitor:
    """`page` is a Playwright page or frame."""

    def __init__(self, page):
        self.page = page
        self.prompt = page.get_by_role("textbox", name="Prompt")
        self.turn = page.locator(".turn:visible").last
        self.canvas = self.turn.locator(".canvas")
        self.slider = self.turn.get_by_role("slider", name="Step")
        self.card = self.turn.get_by_role("group", name="Token")
        self.notices = page.locator("#notices")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def pick(self, name):
        self.page.get_by_role("radio", name=name, exact=True).last.check()

    def slot(self, index):
        return self.canvas.locator(f'[data-slot="{index}"]')

    def earlier(self, index):
        """The same visitor, at an earlier turn."""
        other = copy(self)
        other.turn = self.page.locator(".turn:visible").nth(index)
        other.canvas, other.card = other.turn.locator(".canvas"), other.turn.get_by_role("group", name="Token")
        return other

    def press(self, name):
        self.turn.get_by_role("button", name=name, exact=True).click()

    def version(self, number, of=None):
        """Its text, once it is on show."""
        expect(self.turn.locator(".actions")).to_have_text(f"{number}/{of or number}")
        return self.answer()

    def field(self, name):
        return self.page.get_by_role("textbox", name=name, exact=True)

    def contents(self):
        """Of the messages last sent."""
        return [message["content"] for message in self.request()["messages"]]

    def send(self, prompt):
        self.prompt.fill(prompt)
        self.prompt.press("Enter")
        expect(self.turn.locator(".prompt")).to_have_text(prompt)

    def ask(self, prompt):
        self.send(prompt)
        return self.answer()

    def answer(self):
        """The text on the canvas, once its playback has ended."""
        expect(self.turn.locator(".settled")).to_be_visible()
        return self.canvas.text_content().strip()

    def fill(self, prompt, text):
        self.pick("Fill")
        self.page.get_by_role("textbox", name="Text with gaps").fill(text)
        return self.ask(prompt)

    def submit(self, view, **boxes):
        """Fills a view's boxes, by their labels, and presses Send."""
        self.pick(view)
        for name, text in boxes.items():
            self.field(name).fill(text)
        self.button("Send").click()

    def another_tab(self, url):
        page = self.page.context.new_page()
        page.goto(url)
        page.evaluate("document.getElementById('real-time').checked = true")
        return Visitor(page)

    def set(self, *choices, **sliders):
        self.page.locator("#open-settings").click()
        for choice in choices:
            self.pick(choice)
        for label, value in sliders.items():
            self.page.get_by_role("slider", name=label, exact=True).fill(str(value))
        self.button("Done").click()

    def stop_clock(self):
        """From here on, the page's time passes only by `page.clock.run_for`."""
        self.page.clock.install(time=0)
        self.page.clock.pause_at(3600)

    def select(self, first, last):
        """Drags the mouse from one slot to another."""
        start, end = self.slot(first).bounding_box(), self.slot(last).bounding_box()
        self.page.mouse.move(start["x"] + 1, start["y"] + start["height"] / 2)
        self.page.mouse.down()
        self.page.mouse.move(end["x"] + end["width"] - 1, end["y"] + end["height"] / 2)
        self.page.mouse.up()

    def select_text(self, start, stop):
        """By offsets into the canvas's text, in UTF-16 units."""
        self.canvas.evaluate(SELECT, [start, stop])

    def remask(self, words):
        """The last place where they stand."""
        before = self.canvas.text_content().rpartition(words)[0]
        self.select_text(units(before), units(before + words))
        self.card.get_by_role("button", name="Re-mask").click()

    def downloaded(self, button):
        with self.page.expect_download() as download:
            self.press(button)
        return download.value.path()

    def open_run(self, content, name="run.ndjson"):
        data = content if isinstance(content, bytes) else content.encode()
        self.page.locator("#file").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})

    def copied(self, button, earlier="Copy with them"):
        self.button(button).click()
        if "would hold" in self.turn.locator(".receipt").text_content():
            self.press(earlier)
        expect(self.turn.locator(".receipt")).to_contain_text(f"{button.split()[1].title()} copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def request(self, index=-1):
        self.page.wait_for_function("index => exchanges.at(index)", arg=index)
        return json.loads(self.page.evaluate("index => exchanges.at(index).request", index))

    def reply(self, index=-1):
        """Its lines, with every frame whole."""
        self.request(index)
        lines = parse(self.page.evaluate("index => exchanges.at(index).reply", index))
        for before, line in pairwise(lines):
            for name, changes in line.pop("changed", {}).items():
                line[name] = [changes.get(str(slot), entry) for slot, entry in enumerate(before[name])]
        return lines


def units(text):
    return len(text.encode("utf-16-le")) // 2


def parse(ndjson):
    return [json.loads(line) for line in ndjson.split("\n") if line]


def dump(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
