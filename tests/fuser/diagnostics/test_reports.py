"""The log file, and the commands that rank a run's triggers."""

import codecs
import json
import sys
import warnings
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import fuser
from fuser.cli.main import main
from fuser.diagnostics import logfile
from tests.fuser.diagnostics.fusions import define, window

SAMPLE = Path(__file__).parent / "samples" / "log-format-1.jsonl"
LINES = SAMPLE.read_bytes().splitlines()
HOSTILE = '"><script>alert(1)</script>[/red][link=x]\x1b[2J$title'

SCRIPT = """\
import sys
import torch
import fuser
from neighbour import window

assert __name__ == "__main__"
print("arguments:", sys.argv[1:])
f = fuser.jit(window)
for first in (0, 1, 2, -15):
    f(torch.randn(4, 20), first, 9)
"""


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "log.jsonl").write_bytes(data)
        return tmp_path / "log.jsonl"

    return save


@pytest.fixture
def script(tmp_path):
    def write(ending=""):
        window = "def window(x, first, last):\n    return x[:, first:last] * 2\n"
        (tmp_path / "neighbour.py").write_text(window)
        (tmp_path / "serve.py").write_text(SCRIPT + ending)
        return str(tmp_path / "serve.py")

    yield write
    sys.modules.pop("neighbour", None)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_log_holds_what_a_watch_saw(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_LOG_FILE", str(path := tmp_path / "log.jsonl"))
    fd = window()
    with fuser.watch(graphs=True) as report:
        for first in (0, 1, 2):
            fd.execute([torch.randn(4, 20), first, 9])
    assert [json.loads(line)["format"] for line in path.read_text().splitlines()] == [1, 1]
    assert logfile.read(path) == (report, {}, None)


def test_an_event_after_a_killed_writers_line_is_whole(monkeypatch, saved):
    monkeypatch.setenv("FUSER_LOG_FILE", str(path := saved(LINES[0][:50])))
    window().execute([torch.randn(4, 20), 0, 9])
    report, damaged, _ = logfile.read(path)
    assert (len(report.events), list(damaged)) == (1, [1])


def test_a_log_that_cannot_be_written_warns_once_and_calls_succeed(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_LOG_FILE", str(tmp_path / "absent" / "log.jsonl"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            window().execute([torch.randn(4, 20), 0, 9])
    assert ["FUSER_LOG_FILE" in str(warning.message) for warning in caught] == [True]


def test_the_sample_of_format_1_is_ranked_with_repeats_grouped(capsys):
    triggers = logfile.read(SAMPLE).report.triggers()
    assert [t.seconds for t in triggers] == sorted((t.seconds for t in triggers), reverse=True)
    assert [len(t.events) for t in triggers if t.subject == "`mode`"] == [2]
    assert main(["report", str(SAMPLE)]) == 0
    out = capsys.readouterr().out
    assert "11 events" in out and "sample: Dynamo trace x2" in out
    assert "start of axis 0: zero -> positive   (first = 1, was 0)" in out


@pytest.mark.parametrize(
    "data",
    [
        b"\r\n".join(LINES) + b"\r\n",
        b"\n" + b"\n  \n".join(LINES),
        codecs.BOM_UTF8 + b"\n".join(LINES),
        b"\r\n".join(LINES).decode().encode("utf-16"),
    ],
    ids=["windows", "blank lines", "byte order mark", "utf-16"],
)
def test_a_log_saved_another_way_reads_the_same(data, saved):
    assert logfile.read(saved(data)) == logfile.read(SAMPLE)


def test_a_log_cut_anywhere_keeps_its_whole_lines(saved):
    for kept in range(1, len(LINES[1]), 7):
        report, damaged, cut_short = logfile.read(saved(LINES[0] + b"\n" + LINES[1][:kept]))
        assert (len(report.events), damaged, cut_short) == (1, {}, 2)


@pytest.mark.parametrize(
    "line",
    [b"\xff\x00", b"[1]", b"[" * 100_000, LINES[1][:80], LINES[1].replace(b'"plan"', b'"plot"')],
    ids=["bytes", "no event", "deep", "cut", "wrong field"],
)
def test_a_damaged_line_is_named_and_the_rest_is_reported(line, saved, capsys):
    assert main(["report", str(saved(b"\n".join([LINES[0], b"", line, LINES[2]])))]) == 1
    out, err = capsys.readouterr()
    assert "2 events" in out and "line 3 of" in err and len(err.splitlines()) == 1


@pytest.mark.parametrize(
    ("data", "says"),
    [(LINES[0].replace(b'"format":1', b'"format":2'), "has format 2"), (b"a,b\n", "line 1 of")],
    ids=["newer", "no log"],
)
def test_a_log_that_cannot_be_read_gives_one_line(data, says, saved, capsys):
    assert main(["report", str(saved(data))]) == 1
    out, err = capsys.readouterr()
    assert says in err and len(err.splitlines()) == 1 and not out


def test_an_empty_log_has_a_page_too(saved, tmp_path):
    assert main(["report", str(saved(b"")), "--html", str(tmp_path / "page.html")]) == 0
    assert "Nothing was traced" in Page(tmp_path / "page.html").text


def test_the_page_stands_alone_and_has_its_three_parts(tmp_path):
    assert main(["report", str(SAMPLE), "--html", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
    assert links and {link[1:] for link in links} == {a["id"] for _, a in page.tags if "id" in a}
    assert len(links) == len(LINES) and not any("src" in a for _, a in page.tags)
    for part in ("Triggers, by cost", "Before concretization", "1 kernel fused_mul_sum"):
        assert part in page.text


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(terminal, monkeypatch, tmp_path, capsys):
    def cut(fd, x, n):
        return x[:n] * 2  # <img src=x> [bold]

    monkeypatch.setenv("FUSER_LOG_FILE", str(log := tmp_path / "log.jsonl"))
    monkeypatch.setenv("FORCE_COLOR", "1") if terminal else monkeypatch.delenv("FORCE_COLOR", False)
    monkeypatch.setenv("COLUMNS", "300")
    cut.__name__ = HOSTILE
    fd = define(cut, **{"x": 1, HOSTILE: int})
    for n in (2, -2):
        fd.execute([torch.randn(5), n])
    assert main(["report", str(log), "--html", str(tmp_path / "page.html")]) == 0
    out, page = capsys.readouterr().out, Page(tmp_path / "page.html")
    assert HOSTILE.replace("\x1b", r"\x1b") in out and "[bold]" in out and "\x1b[2J" not in out
    assert HOSTILE in page.text and "<img src=x>" in page.text
    assert not {"script", "img"} & {tag for tag, _ in page.tags}


def test_explain_runs_a_script_as_python_would(script, tmp_path, capsys):
    page = tmp_path / "page.html"
    assert main(["explain", "--html", str(page), script(), "--html", "-h"]) == 0
    out = capsys.readouterr().out
    assert "arguments: ['--html', '-h']" in out
    assert "window: plan x2" in out and "neighbour.py:2  return x[:, first:last] * 2" in out
    assert "After, by segment" in Page(page).text


@pytest.mark.parametrize(
    ("ending", "status", "says"),
    [
        ("sys.exit(3)", 3, ""),
        ("sys.exit('no model')", 1, "no model"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", 130, ""),
    ],
)
def test_explain_reports_however_the_script_ends(ending, status, says, script, capsys):
    assert main(["explain", script(ending)]) == status
    out, err = capsys.readouterr()
    assert "window: plan x2" in out and says in err and "runpy" not in err


def test_the_commands_refuse_what_would_lose_a_run_or_a_file(script, saved, tmp_path, capsys):
    log = str(saved(LINES[0]))
    for arguments in (
        ["explain", str(tmp_path / "absent.py")],
        ["explain", "--html", str(tmp_path / "absent" / "page.html"), script()],
        ["explain", "--html", script(), script()],
        ["report", str(tmp_path / "absent.jsonl")],
        ["report", log, "--html", log],
    ):
        assert main(arguments) == 1
        out, err = capsys.readouterr()
        assert not out and len(err.splitlines()) == 1
