import dataclasses

import pytest

import unhang
from unhang.collect import inputs
from unhang.diagnose.verdict import Verdict
from unhang.evidence.timeline import Event, line
from unhang.explaining import explain_sources
from unhang.report import text
from unhang.report.page import writing

NIGHT = [
    Event(1e9, "start", 1),
    Event(1e9 + 5, "steps", 1, 50, seconds=5, steps=50, data_s=2),
    Event(1e9 + 6, "failure", 1, 60, "process.killed", "Rank 1 was <b>killed</b>."),
    Event(1e9 + 7, "restart", 2),
    Event(1e9 + 99, "end", 2, 9, "none", exit_code=0, lost_s=73),
]


def folder(path, events=NIGHT, saved_as=str.encode, **fields):
    verdict = Verdict("none", "confirmed", "", **fields)
    (path / "verdict.json").write_text(verdict.to_json())
    (path / "timeline.jsonl").write_bytes(saved_as("".join(map(line, events))))
    return path


@pytest.mark.parametrize(
    "saved_as",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode() + b'{"format": 1, "ti',
    ],
)
def test_explain_opens_with_what_happened(tmp_path, saved_as):
    shown = text.render(unhang.explain(folder(tmp_path, saved_as=saved_as)))
    assert shown.startswith("unhang: Finished after 1 restart; 73 s lost.\n")
    assert "attempt 1, after 60 steps: Rank 1 was" in shown


def test_a_run_with_no_end_is_not_said_to_have_finished(tmp_path):
    assert unhang.explain(folder(tmp_path, NIGHT[:-1])).summary.startswith("Still running, or")


def test_only_the_last_run_in_a_folder_counts(tmp_path):
    again = [Event(2e9, "start", 1), dataclasses.replace(NIGHT[-1], attempt=1, time=2e9 + 5)]
    assert unhang.explain(folder(tmp_path, NIGHT + again)).history == ()


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(unhang.UnreadableInput, match="upgrade"):
        unhang.explain(folder(tmp_path, saved_as=lambda t: t.replace(": 1,", ": 2,", 1).encode()))


def test_the_page_draws_the_steps_and_marks_the_incidents(tmp_path):
    warning = Verdict("slow.gc", "likely", "It collects.", fixes=("Call `gc.freeze()`.",))
    page = writing.render(*explain_sources(inputs.from_path(folder(tmp_path, warnings=(warning,)))))
    assert '<rect class="data"' in page and 'class="mark failure" style="left: 6.06%"' in page
    assert "<code>gc.freeze()</code>" in page and "<b>killed" not in page
