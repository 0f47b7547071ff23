"""Record the README's animation from a running server: python scripts/record_page.py http://127.0.0.1:7860

Needs chromium and ffmpeg on PATH. The run and its figures are real. The page's clock is stepped by hand between
screenshots, so the film has the page's own pace however slow the machine is.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

from playwright.sync_api import Locator, Page, sync_playwright

TICK_MS = 100
MAX_BYTES = 1_500_000
PALETTE = "split[a][b];[a]palettegen=max_colors=128[palette];[b][palette]paletteuse=dither=none"
# CSS animations do not follow the page's clock.
ADVANCE_ANIMATIONS = """ms => document.getAnimations().forEach(animation => {
    animation.currentTime = animation.playState === "paused" ? animation.currentTime + ms : 0;
    animation.pause();
})"""


class Film:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.shots: list[bytes] = []

    def roll(self, seconds: float) -> None:
        for _ in range(round(seconds * 1000 / TICK_MS)):
            self.page.clock.run_for(TICK_MS)
            self.page.evaluate(ADVANCE_ANIMATIONS, TICK_MS)
            self.shots.append(self.page.screenshot())

    def roll_answer(self, button: Locator) -> None:
        """Press a button that starts a run, and film the playback to its end."""
        with self.page.expect_request("**/api/generate"):
            button.click()
        self.page.mouse.move(0, 0)
        self.page.locator(".answer.ended:visible").wait_for()
        while not self.page.locator(".settled:visible").count():
            self.roll(TICK_MS / 1000)
        if self.page.locator(".failure").count():
            raise SystemExit(self.page.locator(".failure p").inner_text())

    def save(self, path: Path) -> None:
        source = ["-f", "image2pipe", "-framerate", str(1000 / TICK_MS), "-i", "-"]
        command = ["ffmpeg", "-v", "error", "-y", *source, "-vf", PALETTE, str(path)]
        subprocess.run(command, input=b"".join(self.shots), check=True)


def perform(film: Film, prompt: str) -> None:
    """Ask, have the answer rewritten around the runner-up for an unsure word, fill gaps, and restore a text."""
    page = film.page
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    film.roll(0.6)
    film.roll_answer(page.get_by_role("button", name="Send"))
    film.roll(1)
    page.get_by_role("radio", name="Confidence").check()
    film.roll(1.2)
    words = [word for word in page.locator(".turn .token").all()[3:16] if word.inner_text().isalpha()]
    min(words, key=lambda word: word.evaluate("word => +word.style.getPropertyValue('--level')")).click()
    film.roll(1.2)
    runner_up = page.locator(".alternative:enabled").first
    runner_up.hover()
    film.roll(0.8)
    film.roll_answer(runner_up)
    film.roll(2)
    for view in ("Fill", "Restore"):
        page.get_by_role("radio", name=view).check()
        film.roll(1.2)
        film.roll_answer(page.locator(".example:visible").first)
        film.roll(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--prompt", default="What is a rainbow? Answer in one sentence.")
    parser.add_argument("--out", type=Path, default=Path("docs/media/page.gif"))
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-lcd-text"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 840, "height": 660}, device_scale_factor=1.5)
        page.set_default_timeout(300_000)
        page.clock.install(time=0)
        page.goto(arguments.url)
        page.locator(".example").first.wait_for()
        page.clock.pause_at(3600)
        film = Film(page)
        perform(film, arguments.prompt)
        model = page.locator("#model").inner_text()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    film.save(arguments.out)
    size = arguments.out.stat().st_size
    print(f"{arguments.out}: {size:,} bytes, {len(film.shots) * TICK_MS / 1000:.0f} s, {model}")
    if size > MAX_BYTES:
        raise SystemExit(f"That is over {MAX_BYTES:,} bytes. Choose a prompt with a shorter answer.")


if __name__ == "__main__":
    main()
