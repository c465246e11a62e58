import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

import kit

MARKUP = '</dd></span><script>document.title = "ran"</script><img src="x.png"> {{ 7 * 7 }} \x1b[31m'
BROWSER = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.source = [], "", source
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    @property
    def table(self):
        rows = re.findall(r"<tr class.*", self.source)
        return {cells[0]: cells[1:] for row in rows if (cells := re.findall("<td>(.*?)</td>", row))}

    @property
    def bins(self):
        titles = (attributes["title"] for _, attributes in self.tags if attributes.get("class") == "bin")
        return [[int(number.replace(",", "")) for number in re.findall(r"[\d,]+", title)] for title in titles]


def written(cli, *arguments):
    assert cli("check", *arguments, "--html", "report.html").exit_code in (0, 1)
    return Page(Path("report.html").read_text(encoding="utf-8"))


def chromium(profiles, *options):
    arguments = [*BROWSER, f"--user-data-dir={profiles.mktemp('profile')}", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = Path("report.html").absolute().as_uri()
    return subprocess.run(["chromium", *arguments, *options, page], capture_output=True, check=True, timeout=120).stdout


def of_lengths(jsonl, lengths):
    return jsonl(lambda i: {"input_ids": [5 + i % 200] * (lengths[i] - 1) + [2]}, size=len(lengths))


def test_the_table_gives_what_each_limit_would_cut(cli, jsonl, model):
    page = written(cli, model, "--data", of_lengths(jsonl, [10, 20, 20, 32, 33, 50, 51, 184]), "--max-length", 50)
    assert page.table["32"] == ["4", "50%", "48%"]
    assert page.table["50"] == ["2", "25%", "34%"]
    assert page.table["256"] == ["0", "0%", "0%"]
    assert all(part in page.text for part in ("warning[truncated]", "max_length 50", "row 6 (train.jsonl line 7)"))


@pytest.mark.parametrize(
    ("lengths", "limit"), [([7], 1024), ([2, 2], 0), ([16, 17, 64, 65], 64), ([*range(20, 170), 9000], 100)]
)
def test_the_histogram_holds_every_row_in_its_bin(cli, jsonl, model, lengths, limit):
    bins = written(cli, model, "--data", of_lengths(jsonl, lengths), "--max-length", limit).bins
    assert [rows for _, _, rows in bins] == [sum(low <= n <= high for n in lengths) for low, high, _ in bins]
    assert sum(rows for _, _, rows in bins) == len(lengths)
    assert len(bins) <= 65


def test_rows_that_lose_only_a_newline_are_told_from_truncated_ones(cli, jsonl, model):
    data = jsonl(lambda i: kit.chat_row(1))
    (length,) = re.findall(r"longest (\d+)", written(cli, model, "--data", data).text)
    page = written(cli, model, "--data", data, "--max-length", int(length) - 1)
    assert ("Of those over max_length, 12" in page.text, "[truncated]" in page.text) == (True, False)


def test_a_page_without_tokens_shows_the_findings_and_what_was_skipped(cli, jsonl, model):
    page = written(cli, model, "--data", jsonl(lambda i: {"body": "text"}))
    assert all(part in page.text for part in ("error[bad-columns]", "Not checked", "stop-not-trained"))
    assert not page.bins
    assert "no problems in model" in written(cli, model).text


@needs_chromium
@pytest.mark.slow
def test_in_a_browser_a_users_text_stays_text_and_nothing_is_fetched(cli, jsonl, model, tmp_path_factory):
    data = jsonl(kit.chat_row, "<b>.jsonl", swap={3: {"messages": kit.dialogue(f"<|turn|>{MARKUP}", "Yes.")}})
    written(cli, model, "--data", data)
    shown = Page(chromium(tmp_path_factory, "--dump-dom").decode())
    assert shown.text.count("<script>document.title") == 2  # In the finding and in the preview.
    assert all(part in shown.text for part in ("tokguard: model", "<b>.jsonl line 4", "{{·7·*·7·}}·\\x1b[31m"))
    assert not {tag for tag, _ in shown.tags} & {"script", "img", "link", "iframe", "b"}
    assert not re.search(r"url\(|@import|https?:", shown.source)


@needs_chromium
@pytest.mark.slow
@pytest.mark.current_stack
@pytest.mark.parametrize(("scheme", "dark"), [(0, True), (1, False)])
def test_the_page_follows_the_colour_scheme(cli, jsonl, model, tmp_path_factory, scheme, dark):
    from PIL import Image

    written(cli, model, "--data", jsonl(kit.chat_row))
    chromium(tmp_path_factory, f"--blink-settings=preferredColorScheme={scheme}", "--screenshot=page.png")
    with Image.open("page.png") as picture:
        grey = picture.convert("L")
    background = grey.getpixel((2, 2))
    assert background < 40 if dark else background > 240
    assert sum(count for shade, count in enumerate(grey.histogram()) if abs(shade - background) > 150) > 1000
