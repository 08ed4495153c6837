"""The page in Chromium, on the store that footage.py describes."""

import base64
import io
import re
import shutil
import signal
import time
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from mlvcd.store.layout import create_store
from mlvcd.store.listing import list_store
from support import fault_injection
from support.common import SIZE, build_script_command, wait_until
from support.footage import read_mp4, read_picture_number
from support.simulated import list_counters

pytestmark = pytest.mark.browser

PHONE_DEVICE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "Chromium is not installed; see docs/development.md"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser, start_server, start_daemon):
    """Fails on any page error or request to another host. Depends on the servers so that they stop last."""
    errors, contexts = [], []

    def open_page(url, allow_failed_requests=False, **device):
        def record_console_error(message):
            if message.type == "error" and not (
                allow_failed_requests and "Failed to load resource" in message.text
            ):
                errors.append(message.text)

        contexts.append(browser.new_context(timezone_id="Europe/Berlin", locale="de-DE", **device))
        page, allowed_prefixes = contexts[-1].new_page(), (url.partition("?")[0], "data:", "blob:")
        page.on("pageerror", errors.append)
        page.on("console", record_console_error)
        page.on(
            "request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url)
        )
        page.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else errors.append(dialog)
        )
        page.goto(url)
        expect(page.locator("#play")).to_be_enabled()
        expect(page.locator("#clip-description")).not_to_be_empty()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def read_canvas(page):
    png = base64.b64decode(
        page.evaluate("document.getElementById('frame-canvas').toDataURL()").partition(",")[2]
    )
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def wait_for_picture(page, number):
    wait_until(lambda: (picture := read_canvas(page)).any() and read_picture_number(picture) == number)


def seek_to_time(page, time_of_day):
    page.locator("#seek-time").fill(f"2027-01-15T{time_of_day}")
    expect(page.locator("#timestamp")).to_contain_text(time_of_day)


@pytest.mark.parametrize("device", [{}, PHONE_DEVICE])
def test_lane_click_plays_that_camera_to_the_end(open_page, start_server, card, device):
    page = open_page(start_server(card), **device)
    page.get_by_role("button", name="All", exact=True).click()
    lanes, margin = page.locator("#lanes"), 107 / 30
    position = {"x": lanes.bounding_box()["width"] * (17 + margin) / (107 + 2 * margin), "y": 170}
    (lanes.tap if device else lanes.click)(position=position)
    wait_for_picture(page, 219)
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator("#timestamp")).to_have_text("2027-01-15 09:00:17")
    expect(page.locator("#camera")).to_have_value("rear")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert np.abs(read_canvas(page)[70, 80] - np.array([255, 0, 0])).max() < 12


def test_frame_stepping_is_exact_and_playback_skips_gaps(open_page, start_server, card):
    page = open_page(start_server(card))
    seek_to_time(page, "09:00:04")
    wait_for_picture(page, 40)
    expect(page.locator("#timestamp")).to_contain_text("50 km/h")
    expect(page.locator("#route")).to_be_visible()
    for button, number in (
        ("step-back", 39),
        ("step-forward", 40),
        ("step-forward", 41),
        ("step-back", 40),
        ("step-forward", 41),
    ):
        page.locator(f"#{button}").click()
        wait_for_picture(page, number)
    seek_to_time(page, "09:01:43")
    page.locator("#play").click()
    wait_for_picture(page, 519)
    expect(page.locator("#timestamp")).to_have_text("date unknown")


def test_clip_is_locked_downloaded_and_unlocked(open_page, start_server, card):
    page = open_page(start_server(card))
    expect(page.locator("#events li")).to_contain_text("<img src=x onerror=alert(1)> & caf\u00e9")
    for time_of_day, button in ("09:00:05", "Start here"), ("09:00:17", "End here"):
        seek_to_time(page, time_of_day)
        page.get_by_role("button", name=button).click()
    page.get_by_label("Label").fill("Red van")
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.locator("#events li")).to_have_count(2)
    assert list_counters(card, locked=True) == [2, 3, 4, 5]

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    video = download.value.path()
    assert [read_picture_number(rgb) for _, rgb in read_mp4(video)[0]] == [*range(50, 60), *range(100, 111)]
    expect(page.locator("#export-result")).to_contain_text("a gap of 10.00 s")
    page.get_by_label("Format").select_option("zip")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert "rear/00000005.journal" in archive.namelist()

    page.locator("#events li", has_text="Red van").get_by_role("button", name="Unlock").click()
    expect(page.locator("#events li")).to_have_count(1)
    assert list_counters(card, locked=True) == [2]


def test_browser_plays_and_seeks_an_exported_mp4(browser, mlvcd, card, tmp_path):
    mlvcd("export card a.mp4 --segments 1-7")
    page = browser.new_page()
    page.goto((tmp_path / "a.mp4").as_uri())
    page.wait_for_function("document.querySelector('video')?.readyState >= 2")
    assert page.evaluate("document.querySelector('video').duration") == 12
    page.evaluate(
        "Object.assign(document.querySelector('video'), {currentTime: 9.05, controls: false}).pause()"
    )
    video = page.locator("video")
    wait_until(
        lambda: (
            read_picture_number(np.asarray(Image.open(io.BytesIO(video.screenshot())).convert("RGB"))) == 310
        )
    )
    page.close()


def test_hosted_page_shows_health_and_live_view(open_page, start_daemon):
    daemon = start_daemon("--source", "demo", "--size", str(SIZE), "--listen", "0")
    page = open_page(daemon.wait_until(lambda status: status["page"])["page"])
    expect(page.locator("#health")).to_contain_text("cam0: recording")
    expect(page.locator("#health")).to_contain_text("left until overwriting")
    page.get_by_role("button", name="Live").click()
    expect(page.locator("#timestamp")).to_have_text("live")
    pictures = set()
    wait_until(lambda: pictures.add(read_canvas(page).tobytes()) or len(pictures) > 3)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def get_picture_level(page):
    """The mean pixel value, rounded to a multiple of 10; 0 if no picture is shown."""
    return round(read_canvas(page).mean(), -1)


def test_displayed_speed_is_the_last_fix_at_any_zoom_level(open_page, start_server, card):
    page = open_page(start_server(card))
    seek_to_time(page, "09:00:05")
    page.locator("#step-back").click()
    expect(page.locator("#timestamp")).to_have_text(
        "2027-01-15 09:00:04 \u00b7 50 km/h"
    )  # the next fix is 54
    for _ in range(4):
        click_button(page, "Zoom in")
    click_button(page, "Later")
    expect(page.locator("#route")).to_be_hidden()
    expect(page.locator("#timestamp")).to_have_text("2027-01-15 09:00:04 \u00b7 50 km/h")


def test_seek_into_a_gap_shows_no_picture_and_disables_lock(open_page, start_server, card):
    page = open_page(start_server(card))
    # A gap, the days before and after, and the position of the undated footage.
    for input_value in "15T09:00:10", "14T09:00:01", "16T09:00:01", "15T09:01:46":
        page.locator("#seek-time").fill(f"2027-01-{input_value}")
        expect(page.locator("#overlay-message")).to_have_text(
            f"front has no footage at 2027-01-{input_value.replace('T', ' ')}."
        )
        assert not read_canvas(page).any()
        expect(page.locator("#lock")).to_be_disabled()
        expect(page.locator("#download")).to_be_disabled()
    page.locator("#seek-time").fill("2027-01-15T09:00:10")
    click_button(page, "Next footage: 2027-01-15 09:00:16")
    wait_for_picture(page, 100)
    expect(page.locator("#lock")).to_be_enabled()

    seek_to_time(page, "09:00:03")
    page.locator("#camera").select_option("rear")
    expect(page.locator("#overlay-message")).to_have_text("rear has no footage at 2027-01-15 09:00:03.")
    assert not read_canvas(page).any()
    page.locator("#camera").select_option("front")
    expect(page.locator("#timestamp")).to_contain_text("09:00:0")

    click_button(page, "All")
    page.locator("#lanes").click(position={"x": page.locator("#lanes").bounding_box()["width"] / 2, "y": 70})
    click_button(page, "Previous footage: 2027-01-15 09:00:18")
    wait_for_picture(page, 116)


def test_event_reopens_as_its_clip_and_its_time_is_within_the_clip(open_page, start_server, card):
    page = open_page(start_server(card))
    for time_of_day, button in ("09:00:01", "Start here"), ("09:00:03", "End here"):
        seek_to_time(page, time_of_day)
        click_button(page, button)
    seek_to_time(page, "09:01:41")
    click_button(page, "Lock")
    expect(page.locator("#events li").first).to_contain_text("09:00:01")
    click_button(page, "Reset")
    seek_to_time(page, "09:00:17")
    page.locator("#camera").select_option("rear")
    page.locator("#events li button").first.click()
    expect(page.locator("#clip-description")).to_have_text("2.1 s from 2027-01-15 09:00:01")
    expect(page.locator("#camera")).to_have_value("front")
    with page.expect_download() as download:
        click_button(page, "Download")
    assert [read_picture_number(rgb) for _, rgb in read_mp4(download.value.path())[0]][::20] == [10, 30]
    seek_to_time(page, "09:01:41")
    expect(page.locator("#clip-description")).to_have_text("30 s from 2027-01-15 09:01:26")


@pytest.fixture
def two_cameras(start_daemon, tmp_path):
    """A recorder with a quota, whose cameras show the levels 50 (front) and 170 (rear)."""
    fault_injection.plug_camera(tmp_path, 0, "port1", 59)
    fault_injection.plug_camera(tmp_path, 1, "port2", 162)
    create_store(tmp_path / "store")
    (tmp_path / "a.toml").write_text(
        "store = {path = 'store', quota = '500M'}\n"
        "camera = [{name = 'front', source = 'dev/video0'}, {name = 'rear', source = 'dev/video1'}]\n"
    )
    command = [*build_script_command("fault_injection"), tmp_path]
    daemon = start_daemon("--config", "a.toml", "--listen", "0", program=command, cwd=tmp_path)
    daemon.url = daemon.wait_until(lambda status: status["page"])["page"]
    return daemon


def test_lock_and_download_in_live_view_use_the_current_time(open_page, two_cameras, tmp_path):
    page = open_page(two_cameras.url)
    click_button(page, "End here")
    click_button(page, "Live")
    fault_injection.set_camera_behaviour(tmp_path, 0, 213, "still")
    wait_until(lambda: get_picture_level(page) == 230)
    two_cameras.wait_for_frames(two_cameras.send_command("status")["frames"] + 15)
    before_click = time.time()
    click_button(page, "Lock")
    expect(page.locator("#toast")).to_have_text("Locked as event 1.")
    assert before_click <= list_store(two_cameras.store).events[0].utc <= time.time()
    with page.expect_download(timeout=240_000) as download:  # the export runs at idle priority
        click_button(page, "Download")
    assert round(read_mp4(download.value.path())[0][-1][1].mean(), -1) == 230


def test_live_view_never_shows_a_stale_picture_or_another_camera(open_page, two_cameras, tmp_path):
    page = open_page(two_cameras.url, allow_failed_requests=True)
    page.locator("#camera").select_option("front")
    click_button(page, "Live")
    wait_until(lambda: get_picture_level(page) == 50)
    fault_injection.set_camera_behaviour(tmp_path, 1, 162, "failing")
    expect(page.locator("#health .error")).to_contain_text(["Input/output error"])
    page.locator("#camera").select_option("rear")
    expect(page.locator("#overlay-message")).to_contain_text("Input/output error")
    assert not read_canvas(page).any()

    fault_injection.set_camera_behaviour(tmp_path, 1, 162, "still")
    wait_until(lambda: get_picture_level(page) == 170)
    expect(page.locator("#timestamp")).to_have_text("live")
    fault_injection.set_camera_behaviour(tmp_path, 1, 162, "silent")
    expect(page.locator("#timestamp")).to_have_text("no live picture")
    assert not read_canvas(page).any()

    two_cameras.store.rename(tmp_path / "card")
    expect(page.locator("#events-placeholder")).to_contain_text("cannot be read")
    fault_injection.set_camera_behaviour(tmp_path, 1, 213, "still")
    wait_until(lambda: get_picture_level(page) == 230)
    click_button(page, "Lock")
    expect(page.locator("#toast")).to_contain_text("will be locked once the store is back")


def test_hung_or_killed_recorder_is_not_shown_as_recording(open_page, two_cameras, start_server):
    hosted, standalone = (
        open_page(url, allow_failed_requests=True)
        for url in (two_cameras.url, start_server(two_cameras.store))
    )
    expect(hosted.locator("#health")).to_contain_text("of 500 MB")
    two_cameras.process.send_signal(signal.SIGSTOP)
    expect(hosted.locator("#health .error", has_text="timed out after 3 s")).to_be_visible()
    expect(hosted.locator("#health .ok")).to_have_count(0)
    expect(hosted.locator("#health")).not_to_contain_text(re.compile(r"B of |until overwriting"))
    two_cameras.process.kill()
    for page, cause in (hosted, "The server is unreachable"), (standalone, "no recorder is listening"):
        expect(page.locator("#health .error", has_text=cause)).to_be_visible()
        expect(page.locator("#health .ok")).to_have_count(0)


def test_ended_camera_and_unresponsive_server_are_shown_as_errors(open_page, start_daemon, tmp_path, clip):
    (tmp_path / "a.toml").write_text(
        "store.path = 'store'\n"
        f"[[camera]]\nname = 'a'\nsource = 'demo'\nsize = '{SIZE}'\nfps = 2\n"
        f"[[camera]]\nname = 'b'\nsource = '{clip}'\n"
    )
    create_store(tmp_path / "store")
    daemon = start_daemon("--config", "a.toml", "--listen", "0", cwd=tmp_path)
    page = open_page(daemon.wait_until(lambda status: status["page"])["page"], allow_failed_requests=True)
    expect(page.locator("#health .error", has_text="b: ended")).to_be_visible()
    page.locator("#camera").select_option("a")
    click_button(page, "Live")
    expect(page.locator("#timestamp")).to_have_text("live")
    page.route("**/api/*", lambda route: None)  # every API request now hangs
    expect(page.locator("#health .error", has_text="timed out after 5 s")).to_be_visible()
    expect(page.locator("#health .ok")).to_have_count(0)
    expect(page.locator("#overlay-message")).to_contain_text(re.compile("No picture from a since|timed out"))
    assert not read_canvas(page).any()
