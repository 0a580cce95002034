import pytest
from playwright.sync_api import expect

from guard_support import encode_base64, make_attacked_photo, make_clean_photo, make_typeset_pdf
from support import encode_image

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

CLEAN, ATTACKED = encode_image(make_clean_photo()), encode_image(make_attacked_photo())
BUILD_TRANSFER = """files => {
    const transfer = new DataTransfer();
    for (const [name, text] of files)
        transfer.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], name));
    return transfer;
}"""


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        yield opened


def choose_file(page, content):
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": content})


def test_each_dropped_file_gets_a_named_row_with_a_thumbnail(page, client):
    page.goto(str(client.base_url))
    expect(page.locator("#limits")).to_contain_text("PDF. Each file may have up to 50 MB")
    expect(page.locator("#legend")).to_contain_text("exceeds the threshold")
    expect(page.locator("#key")).to_be_hidden()
    files = {"a.png": CLEAN, "<i>b</i>.png": ATTACKED, "c.pdf": make_typeset_pdf(None), "d.txt": b"junk"}
    transfer = page.evaluate_handle(BUILD_TRANSFER, [[name, encode_base64(content)] for name, content in files.items()])
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    expect(page.locator(".verdict")).to_have_text(["Clean", "Adversarial", "Clean", "Not scored"])
    expect(page.locator(".name")).to_have_text(list(files))
    expect(page.locator(".row img:visible")).to_have_count(3)
    expect(page.locator(".detail").last).to_contain_text("not an image")
    expect(page.locator("#summary")).to_have_text("1 adversarial, 1 not scored, 2 clean")


def test_choosing_a_changed_file_again_replaces_its_verdict(page, client, tmp_path):
    page.goto(str(client.base_url))
    for content, verdict in [(CLEAN, "Clean"), (ATTACKED, "Adversarial")]:
        (tmp_path / "a.png").write_bytes(content)
        page.set_input_files("#file", tmp_path / "a.png")
        expect(page.locator(".verdict")).to_have_text([verdict])
        expect(page.locator("#file")).to_have_value("")


def test_a_server_that_is_down_or_slow_is_explained_with_a_retry(page, client):
    page.clock.install()
    page.goto(str(client.base_url))
    retry = page.get_by_role("button", name="Retry", exact=True)
    page.route("**/v1/explain", lambda route: route.abort("connectionrefused"), times=1)
    choose_file(page, CLEAN)
    expect(page.locator(".detail")).to_contain_text("cannot be reached")
    page.route("**/v1/explain", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), times=1)
    retry.click()
    expect(page.locator(".detail")).to_contain_text("status 502")
    page.route("**/v1/explain", lambda route: None, times=1)
    with page.expect_request("**/v1/explain"):
        retry.click()
    page.clock.fast_forward(6000)
    expect(page.locator(".detail")).to_contain_text("slow")
    retry.click()
    expect(page.locator(".verdict")).to_have_text("Clean")


def test_the_page_works_with_an_api_key(page, keyed_client):
    page.goto(str(keyed_client.base_url))
    choose_file(page, ATTACKED)
    expect(page.locator(".detail")).to_contain_text("API key")
    page.fill("#key", keyed_client.headers["x-api-key"])
    page.press("#key", "Enter")
    expect(page.locator(".verdict")).to_have_text("Adversarial")
    choose_file(page, bytes(2_000_001))
    expect(page.locator(".detail")).to_contain_text("limit of 2 MB")
