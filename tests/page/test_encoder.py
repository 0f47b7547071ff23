"""The page on a model that has no chat format."""

from playwright.sync_api import expect

from tests.serving import serve


def test_the_page_opens_on_fill_and_says_why(visit, encoder_folder):
    with serve(encoder_folder, threads=1, backend="int8") as server:
        visitor = visit(server.url)
        expect(visitor.page.locator("#notices")).to_contain_text("cannot chat")
        expect(visitor.page.locator("#fill")).to_be_visible()
        visitor.button("The ___ of France is ___.").click()
        expect(visitor.page.locator("#fill .turn")).to_contain_text("of France is")
