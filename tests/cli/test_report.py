import shutil

import pytest
from playwright.sync_api import sync_playwright

from fixtures.builder import TraceBuilder
from fixtures.make_synthetic import train
from tests.support import CPU_TRAIN, FIXTURES, JOB

ATTACK = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is absent")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(cli, browser, tmp_path):
    """Write a report and open it. It must raise no error and ask for nothing but itself."""
    target, page, problems = tmp_path / "report.html", browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on(
        "request", lambda request: request.url == target.as_uri() or problems.append(request.url)
    )

    def open_report(*arguments):
        assert cli("report", *arguments, "-o", target).code == 0
        page.goto(target.as_uri())
        for canvas in page.locator("canvas").all():
            canvas.hover(position={"x": 150, "y": 30})
        return page

    yield open_report
    page.close()
    assert problems == []


def test_sorting_filtering_zooming_and_hostile_names(opened, tmp_path):
    built = train(4000)
    with built.step(7), built.span(ATTACK), built.op(ATTACK):
        for name in (ATTACK, "a", "b"):
            built.launch(name, 900)
    page = opened(built.write(tmp_path / "t.json"))
    assert page.locator("h2").first.inner_text() == "Findings"
    assert page.locator("img").count() == 0

    table = page.locator("#kernels .table").first
    names = table.locator("tbody tr:visible td:first-child")
    assert ATTACK in names.all_inner_texts() and "gemm" in names.first.inner_text()
    for falling in (True, False):
        table.get_by_role("button", name="Median").click()
        medians = table.locator("td:nth-child(5)").evaluate_all(
            "cells => cells.map(c => +c.dataset.v)"
        )
        assert medians == sorted(medians, reverse=falling)
    table.get_by_role("searchbox").fill("onerror")
    assert names.all_inner_texts() == [ATTACK]

    canvas, shown = page.locator("#timeline canvas"), page.locator("#timeline output")

    def view():
        return shown.inner_text(), canvas.evaluate("canvas => canvas.toDataURL()")

    whole = view()
    page.get_by_role("button", name="Zoom in").click()
    assert all(now != before for now, before in zip(view(), whole, strict=True))
    page.get_by_role("button", name="Reset").click()
    assert view() == whole
    canvas.dispatch_event("wheel", {"deltaY": -100})
    assert view()[0] != whole[0]
    page.get_by_role("button", name="Light / dark").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"


def test_a_job_with_a_baseline(opened):
    page = opened(JOB, "--baseline", FIXTURES / "baselines/format1.json")
    assert "Rank 2 is the straggler" in page.locator("#findings").inner_text()
    assert "Step time regressed" in page.locator("#changes").inner_text()
    page.locator("#ranks select").select_option("idle")
    assert "2.12 ms (deep)" in page.locator("#ranks output").inner_text()


@pytest.mark.parametrize("path", [CPU_TRAIN, FIXTURES / "producers/candle.jsonl"])
def test_other_kinds_of_trace(opened, path):
    assert opened(path).locator("#memory canvas").count()


def test_a_section_without_evidence_says_how_to_record_it(cli):
    page = cli("report", FIXTURES / "malformed/bare_inf.json", "-o", "-").out
    assert all(
        text in page
        for text in ("record_shapes=True", "profile_memory=True", "prof.step()", "bare_value")
    )


def test_the_size_is_bounded(cli, tmp_path):
    built = TraceBuilder()
    for step in range(700):
        name = f"{step}<&\u6a21" * 400
        with built.step(step), built.span(name), built.op(name):
            built.host(step % 7 + 1)
            built.launch(name, step % 11 + 1)
    assert cli("report", built.write(tmp_path / "t.json"), "-o", tmp_path / "r.html").code == 0
    assert (tmp_path / "r.html").stat().st_size < 3_000_000
