"""The settings sheet."""

import pytest
import requests
from playwright.sync_api import expect

from tests import open_checkpoints
from tests.page.visitor import FRANCE
from tests.serving import serve


def test_ranges_defaults_and_presets_come_from_the_server(visitor, toy_server):
    ready = requests.get(f"{toy_server.url}/api/ready").json()
    defaults = {name: value for name, value in ready["defaults"].items() if name != "steps_per_token"}
    visitor.ask(FRANCE)
    assert visitor.reply()[0]["settings"] == defaults | {"stop": []}
    assert defaults.keys() - visitor.request().keys() == {"max_tokens", "steps"}  # so the length is only room

    visitor.page.locator("#open-settings").click()
    for label, name in {"Length": "max_tokens", "Temperature": "temperature", "Threshold": "threshold"}.items():
        slider = visitor.page.get_by_role("slider", name=label)
        assert [float(slider.get_attribute(end)) for end in ("min", "max")] == ready["limits"][name]
    expect(visitor.page.get_by_role("combobox", name="Mode")).to_have_count(0)
    visitor.button("Done").click()

    visitor.set("Careful", "From the left", Length=20, Temperature=0.5)
    visitor.ask("Hi")
    changes = {"max_tokens": 20, "steps": 20, "threshold": 1, "temperature": 0.5, "order": "left_to_right"}
    assert changes.items() <= visitor.reply()[0]["settings"].items()
    visitor.set("Fast")
    visitor.ask("Hello")
    assert visitor.request()["threshold"] < defaults["threshold"]

    visitor.page.locator("#open-settings").click()
    visitor.button("Reset").click()
    expect(visitor.page.get_by_role("radio", name="Balanced")).to_be_checked()
    expect(visitor.page.get_by_role("slider", name="Length")).to_have_value(str(defaults["max_tokens"]))


def test_a_tight_step_budget_is_flagged_before_and_after(visitor):
    visitor.set(Length=192)
    expect(visitor.page.locator("#preset")).to_have_text("balanced")
    visitor.set(Steps=8)
    expect(visitor.page.locator("#preset")).to_have_text("tight step budget")
    visitor.ask("Describe a harbour")
    expect(visitor.turn).to_contain_text("Tight step budget: 12 for 192 slots")


def test_the_modes_are_the_models(visit, causal_server):
    visitor = visit(causal_server.url)
    visitor.page.get_by_role("combobox", name="Mode").select_option("Speculative")
    visitor.set(Length=8)
    visitor.ask("Hi")
    assert visitor.reply()[0]["settings"]["mode"] == "speculative"


def test_a_small_step_budget_or_another_order_leaves_verification_on(visit, causal_server):
    visitor = visit(causal_server.url)
    visitor.set(Length=16, Tolerance=0.5, Steps=4)
    visitor.set("Random")
    visitor.ask("Hi")
    assert {"steps": 4, "tolerance": 0.5, "order": "random"}.items() <= visitor.reply()[0]["settings"].items()
    expect(visitor.page.locator("#preset")).to_have_text("custom")


def test_a_seed_is_sent_until_it_is_cleared_and_a_bad_one_is_named(visitor):
    seed = visitor.page.get_by_role("spinbutton", name="Seed")
    for typed, sent in [("0", 0), ("42", 42), ("1.5", None), ("", None)]:
        visitor.page.locator("#open-settings").click()
        seed.fill(typed)
        expect(visitor.page.get_by_text("no whole number")).to_have_count(int(typed == "1.5"))
        visitor.button("Done").click()
        visitor.ask(f"Hi {typed}".strip())
        assert visitor.request().get("seed") == sent


@pytest.mark.parametrize(("name", "order"), [("dream", "entropy"), ("fast", "confidence")])
def test_an_open_diffusion_model_brings_its_defaults_to_the_page(visit, tmp_path, name, order):
    open_checkpoints.write(folder := tmp_path / name, name)
    with serve(folder, threads=1) as server:
        visitor = visit(server.url)
        visitor.set(Length=24)
        assert visitor.ask("Hi") == visitor.reply()[-1]["text"].strip()
        assert visitor.request()["order"] == order
        asked = {"messages": visitor.request()["messages"], "max_tokens": 24}
        assert (
            server.post("/v1/chat/completions", asked).json()["choices"][0]["message"]["content"]
            == visitor.reply()[-1]["text"]
        )


def test_a_seed_outlasts_a_reload(visitor):
    visitor.page.locator("#open-settings").click()
    visitor.page.get_by_role("spinbutton", name="Seed").fill("42")
    visitor.button("Done").click()
    for _ in range(2):
        visitor.page.reload()
        visitor.ask("Pick a colour.")
        assert visitor.request()["seed"] == 42
    visitor.page.locator("#open-settings").click()
    expect(visitor.page.get_by_role("spinbutton", name="Seed")).to_have_value("42")
