"""The page, as a person uses it."""

import numpy as np
from playwright.sync_api import expect

import arctune

TURN = np.linspace(0, 2 * np.pi, 17)
CIRCLE = [np.c_[np.cos(TURN), 0.9 * np.sin(TURN)]]
TRIANGLE = [[(-0.9, 0.8), (0.1, -0.9), (1, 0.9), (-1, 0.9)]]
CROSS = [[(-0.8, -1), (0.9, 0.9)], [(0.8, -0.9), (-0.9, 1)]]
PLUS = [[(0, -1), (0.05, 1)], [(-1, 0), (1, 0.05)]]
OTHER_PLUS = [[(0.08, -0.9), (0, 1)], [(-0.9, 0.05), (1, -0.03)]]
NAME = '<img src=x onerror="throw 1"> plus é ✚'


def draw(page, strokes, size=120):
    page.click("#clear")
    box = page.locator("#pad").bounding_box()
    for stroke in strokes:
        first, *others = np.array(stroke) * size + [box["x"] + 170, box["y"] + 190]
        page.mouse.move(*first)
        page.mouse.down()
        for point in others:
            page.mouse.move(*point)
        page.mouse.up()


def says(page, message):
    expect(page.locator("#status")).to_contain_text(message)


def reads(page, strokes, answer, **options):
    draw(page, strokes, **options)
    expect(page.locator("#answer")).to_have_text(answer)


def teach(page, strokes, name):
    draw(page, strokes)
    page.fill("#name", name)
    page.press("#name", "Enter")
    says(page, f"Kept as '{name}'.")


def download(page):
    with page.expect_download() as started:
        page.click("#download")
    return started.value.path()


def test_learns_remembers_and_gives_its_state_back(page, site, tmp_path):
    says(page, "Ready.")
    reads(page, CIRCLE, "circle")
    reads(page, CROSS, "cross", size=40)
    reads(page, PLUS, "Not sure")
    teach(page, PLUS, NAME)
    reads(page, OTHER_PLUS, NAME)
    assert not page.locator("img").count()
    reads(page, TRIANGLE, "triangle")
    page.get_by_role("button", name="tick", exact=True).click()
    says(page, "Kept as 'tick'.")
    reads(page, TRIANGLE, "tick")

    before = download(page).read_bytes()
    page.evaluate("""() => {
      const [train, cancel, bar] = ["train", "cancel", "progress"].map(
        (id) => document.getElementById(id));
      new MutationObserver(() => bar.value && (window.reached = bar.position, cancel.click()))
        .observe(bar, { attributes: true });
      train.click();
    }""")
    says(page, "Cancelled.")
    assert 0 < page.evaluate("reached") < 1
    page.reload()
    says(page, "Ready.")
    assert download(page).read_bytes() == before
    page.click("#train")
    says(page, "Trained.")
    trained = download(page).read_bytes()
    assert trained != before

    page.reload()
    says(page, "Ready.")
    reads(page, OTHER_PLUS, NAME)
    page.screenshot(path=tmp_path / "page.png")
    state = download(page)
    assert state.read_bytes() == trained
    arctune.unbundle(site / "sketches.onnx", state, tmp_path / "learnt.onnx")
    plus = np.zeros((32, 32), np.float32)
    plus[3:29, 15:17] = plus[15:17, 3:29] = 1
    (found,) = arctune.Classifier(tmp_path / "learnt.onnx").predict(plus.reshape(1, -1))
    assert found.label == NAME

    page.get_by_label(f"Forget {NAME}").click()
    says(page, "Forgot")
    reads(page, PLUS, "Not sure")
    expect(page.locator("#examples")).to_have_text("1")


def test_a_second_tab_waits_and_loses_nothing(page, address):
    other = page.context.new_page()
    other.goto(address)
    says(other, "other tab")
    teach(page, PLUS, "plus")
    page.close()
    says(other, "Ready.")
    reads(other, PLUS, "plus")


def test_a_damaged_state_stays_until_the_person_starts_again(page):
    teach(page, [[(0, 0)]], "dot")
    page.evaluate("""async () => {
      const store = await caches.open("arctune"), [key] = await store.keys();
      await store.put(key, new Response((await (await store.match(key)).blob()).slice(0, -9)));
    }""")
    for _ in range(2):
        page.reload()
        says(page, "The state is damaged")
    page.click("#reset")
    says(page, "Ready.")
    expect(page.locator("#examples")).to_have_text("0")
