"""What the panel is told about a run, and what it is not."""

import json
import math
import os
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.run_folders import START, WrittenRun

from trainer_core.errors import UserError
from trainer_core.panel import columns, log_tail
from trainer_core.panel.columns import MAX_POINTS, Columns
from trainer_core.panel.log_tail import LogTail
from trainer_core.panel.shelf import RunShelf


@pytest.fixture
def run(tmp_path):
    return WrittenRun.create(tmp_path / "runs" / "cat")


@pytest.fixture
def shelf(run):
    return RunShelf(run.folder.parent)


@pytest.fixture
def ask(shelf):
    def ask(view="loss", after=None, name="cat", folder="", span=()):
        answer = shelf.state(name, folder, view, after["cursor"] if after else "", *span)
        return json.loads(json.dumps(answer, allow_nan=False))

    return ask


LINES = st.one_of(
    st.dictionaries(st.sampled_from("ab"), st.text(max_size=5) | st.lists(st.integers(), max_size=2)).map(json.dumps),
    st.sampled_from(["", "[1]", '{"a": "cut', '{"a": [', '{"a": 1', "\0\0\0"]),
)


@given(st.lists(LINES), st.lists(st.integers(1, 40)), st.sampled_from(["\n", "\r\n"]))
def test_a_log_gives_its_whole_lines_once_however_it_is_cut(tmp_path_factory, lines, cuts, newline):
    path = tmp_path_factory.mktemp("log") / "events.jsonl"
    data, tail, read = "".join(line + newline for line in lines).encode(), LogTail(path), []
    for cut in [*cuts, len(data)]:
        with path.open("ab") as file:
            file.write(data[:cut])
        data = data[cut:]
        assert not tail.was_replaced()
        read += tail.read()
    assert read == [json.loads(line) for line in lines if line.endswith("}")]


@given(
    st.lists(st.tuples(st.integers(-6, 3), st.none() | st.integers(-99, 99)), max_size=80),
    st.tuples(st.integers(-9, 40), st.integers(-9, 99)),
)
def test_each_point_sums_up_the_rows_that_count(moves, span):
    table, rows, x = Columns("other", "value"), {}, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "MAX_POINTS", 3)
        for move, value in moves:
            x += move if move < -4 else abs(move)
            table.add(x, [0, value])
            rows = {earlier: value for earlier, value in rows.items() if earlier < x} | {x: value}
            view, inside = table.view(["value"], *span), [x for x in rows if span[0] <= x <= span[1]]

            assert len(view["x"]) <= 4 and view["x"][-1:] == inside[-1:]
            for index, (before, last) in enumerate(zip([-math.inf, *view["x"]], view["x"], strict=False)):
                known = [rows[x] for x in inside if before < x <= last and rows[x] is not None]
                for name, points in view["value"].items():
                    summarize = {"low": min, "mean": statistics.mean, "high": max}[name]
                    assert points[index] == (pytest.approx(summarize(known), rel=1e-3) if known else None)


def test_after_a_crash_the_later_steps_count(run, ask):
    run.train(1, 4, 10, loss=1)
    run.save(4, 0.9)
    run.train(5, 8, 10, loss=100)
    with run.events_path.open("ab") as log:
        log.write(b'{"event": "step", "t": 1, "step": 9, "lo\n')
    crashed = ask()
    assert (crashed["now"]["step"], crashed["now"]["saved"], crashed["live"]) == (8, 4, False)

    run.train(5, 6, 10, loss=4)
    steps, held_out = (answer := ask(after=crashed))["view"]["tables"]
    assert steps["x"] == [1, 2, 3, 4, 5, 6] and steps["loss"]["mean"] == [1, 1, 1, 1, 4, 4]
    assert steps["average"]["mean"] == [1, 1, 1, 1, 1.6, 2.08] and answer["now"]["average"] == pytest.approx(2.08)
    assert (held_out["x"], held_out["held_out"]["mean"]) == ([4], [0.9])


def test_unknown_figures_stay_unknown_and_odd_lines_are_skipped(run, ask):
    run.train(1, 1, 9, loss=2, vram_bytes=None)
    run.train(2, 2, 9, loss=math.nan, step_s=None, vram_bytes=0)
    run.train(3, 3, 9, loss="high")
    run.append("events.jsonl", [{}, {"event": "preview", "images": 3}, {"event": "new", "text": "x" * 600_000}])
    run.log("note", message="still read")
    run.append("telemetry.jsonl", [{"t": START, "clock_mhz": 2500}, {"power_w": 1}, {"t": START, "power_w": "?"}])
    answer = ask()
    assert answer["view"]["tables"][0]["loss"]["mean"] == [2, None]
    assert [answer["now"][key] for key in ("step", "average", "vram_gib")] == [2, 2, None]
    assert answer["now"]["note"]["message"] == "still read"
    (sensors,) = ask("gpu")["view"]["tables"]
    assert (sensors["power_w"]["mean"], sensors["clock_mhz"]["mean"]) == ([None], [2500])


@pytest.mark.parametrize("steps", [0, 2, 5, 50])
def test_a_replaced_log_is_read_from_its_start(run, ask, steps):
    run.train(1, 5, 50, loss=1)
    before = ask()
    run.events_path.unlink()
    if steps:
        run.train(1, steps, 50, loss=2)
        os.utime(run.events_path, (START, START))
    after = ask(after=before)
    assert after["fresh"] and after["view"]["tables"][0]["loss"]["mean"] == [2] * steps


def test_an_update_reads_and_sums_only_what_is_new(run, ask, monkeypatch):
    parsed, summed, parse, summarize = [], [], log_tail._parse, Columns._summarize
    monkeypatch.setattr(log_tail, "_parse", lambda lines: parsed.append(len(lines)) or parse(lines))
    monkeypatch.setattr(Columns, "_summarize", lambda *args: summed.append(args[1:]) or summarize(*args))
    run.train(1, 20_000, 30_000)
    run.preview(100, {"a": "red"})
    first = ask()
    assert MAX_POINTS / 2 <= len(first["view"]["tables"][0]["x"]) <= MAX_POINTS

    del parsed[:], summed[:]
    unchanged = ask(after=first)
    assert "view" not in unchanged and not unchanged["previews"] and not unchanged["fresh"]
    run.train(20_001, 20_001, 30_000)
    assert ask(after=unchanged)["view"]["tables"][0]["x"][-1] == 20_001
    assert (parsed, summed) == ([1], [(19_968, 20_001)])
    assert ask(after=first, span=(700, 709))["view"]["tables"][0]["x"] == list(range(700, 710))


def test_a_preview_is_sent_once_and_again_when_it_gains_an_image(run, ask):
    run.preview(0, {"a": "red"})
    run.preview(5, {"a": "red"})
    run.preview(5, {"a": "red"}, quick=True)
    first = ask()
    run.preview(0, {"b": "blue"})
    (preview,) = ask(after=first)["previews"]
    assert [image["prompt"] for image in preview["images"]] == ["a", "b"]
    assert [(preview["step"], preview["quick"]) for preview in ask()["previews"]] == [(5, False), (5, True), (0, False)]


def test_previews_with_other_settings_form_another_group(run, ask):
    run.preview(5, {"a": "red"}, group="small")
    run.preview(5, {"a": "blue"}, group="large")
    assert [(preview["step"], preview["group_label"]) for preview in ask()["previews"]] == [(5, "small"), (5, "large")]


def test_state_has_the_steps_of_a_start_that_trained_no_step(run, ask):
    run.train(310, 310, 310)
    run.save(310)
    run.settings_path.write_text("steps = 400")
    assert [ask()["now"][key] for key in ("step", "steps")] == [310, 400]


def test_state_finds_a_run_by_its_directory_name(run, ask):
    WrittenRun.create(run.folder.with_name("cat-2"), "cat")
    run.train(1, 1, 1)
    assert ask(name="cat-2")["run"] == "cat-2"


def test_state_reports_a_truncated_lora(run, ask):
    assert ask()["problems"] == []
    run.lora_path("cat", 5).write_bytes(b"truncated")
    (problem,) = ask()["problems"]
    assert "cat-000005.safetensors" in problem


def test_marks_lie_on_the_lines_of_telemetry_across_a_pause(run, ask):
    run.watch(0, 100)
    run.watch(50_000, 50_100)
    stall = {"kind": "stall", "start": START + 50_010}
    run.log("verdict", **stall, end=None, message="Press Burst now.")
    assert [(mark["start"], mark["end"]) for mark in ask("gpu")["view"]["marks"]] == [(110, 200)]

    run.log("burst", start=START + 50_020, end=START + 50_024, dud=True, message="A dud.")
    run.log("verdict", **stall, end=START + 50_040, message="It is over.")
    answer = ask("gpu")
    marks = [(mark["kind"], mark["start"], mark["end"]) for mark in answer["view"]["marks"]]
    assert marks == [("stall", 110, 140), ("dud", 120, 124)]
    assert [answer["now"]["verdict"][key] for key in ("message", "ending")] == ["Press Burst now.", "It is over."]
    assert not ask("gpu", span=(0, 100))["view"]["marks"]


def test_a_new_worker_ends_the_last_ones_troubles(run, ask):
    run.log("verdict", kind="hang", start=START, end=None, message="Hung.")
    run.log("error", START + 5, message="Out of memory.")
    assert ask()["now"]["error"] == "Out of memory."
    run.log("phase", START + 900, phase="load", message="Loading")
    now = ask()["now"]
    assert not now["error"] and now["verdict"]["end"] == START + 5


def test_a_pause_for_a_preview_ends_nothing_and_a_false_alarm_is_forgotten(run, ask):
    def start_worker():
        run.log("phase", phase="load", message="Loading")
        run.log("note", message="Not compiled.")

    start_worker()
    run.log("verdict", kind="cpu", start=START, end=None, message="On the CPU.")
    for end in (None, START + 1):
        run.log("verdict", kind="stall", start=START + 1, end=end, message="Stalled.")
    run.log("end", step=5, paused=True, message="Paused.")
    run.log("note", message="The preview failed.")
    start_worker()
    now = ask()["now"]
    assert (now["verdict"]["kind"], now["verdict"]["end"]) == ("cpu", None)
    assert (now["note"]["message"], now["setup"]) == ("The preview failed.", ["Not compiled."])
    assert "stall" not in [mark["kind"] for mark in ask("gpu")["view"]["marks"]]


def test_a_name_leads_to_its_live_run_or_else_its_latest(run, ask):
    second, namesake = (
        WrittenRun.create(run.folder.with_name(f"cat-{n}"), name) for n, name in ((2, "cat"), (3, None))
    )
    for age, each in enumerate([namesake, second, run]):
        each.train(1, 1, 1)
        os.utime(each.events_path, (START - age, START - age))
    assert (ask()["run"], ask()["runs"]) == ("cat-2", ["cat-2", "cat"])
    assert ask(folder="cat")["run"] == "cat" and ask(folder="cat-3")["run"] == "cat-2"
    assert ask(name=None, folder="cat-3")["runs"] == ["cat-3"]
    assert ask(name="dog") == ask(name=None) == {"run": None}
    with run.locked("owner"):
        assert (ask()["run"], ask()["live"]) == ("cat", True)


def test_only_a_live_run_takes_requests(run, shelf, ask):
    with run.locked("owner"):
        shelf.ask("cat", "save")
        assert ask()["pending"] == ["save"] and run.take_request("SAVE_NOW")
        with pytest.raises(UserError, match="none of save"):
            shelf.ask("cat", "run.toml")
    with pytest.raises(UserError, match="not being trained"):
        shelf.ask("cat", "stop")
    assert [path.name for path in run.folder.iterdir()] == ["state"]


def test_nothing_is_served_but_a_runs_logs_and_previews(run, shelf, ask, tmp_path):
    outside = WrittenRun.create(tmp_path / "private", "cat")
    for each in (run, outside):
        each.preview(1, {"a": "red"})
    file = "previews/000001-0.png"
    assert shelf.picture("cat", file, False) == ((run.folder / file).read_bytes(), "image/png")

    run.folder.with_name("linked").symlink_to(outside.folder)
    (run.folder / "previews" / "linked.png").symlink_to(outside.folder / file)
    (run.folder / "beside.png").write_bytes((run.folder / file).read_bytes())
    assert ask(folder="linked")["runs"] == ["cat"]
    for folder in ("linked", "../private", str(outside.folder), "", ".", "..", "cat/state"):
        with pytest.raises(UserError):
            shelf.picture(folder, file, False)
    for other in ("previews/linked.png", "previews/../beside.png", "state/run.json", str(outside.folder / file)):
        with pytest.raises(UserError):
            shelf.picture("cat", other, False)

    (run.folder / "STOP_NOW").symlink_to(tmp_path / "made")
    with run.locked("owner"), pytest.raises(UserError, match="leads out"):
        shelf.ask("cat", "stop")
    run.events_path.unlink()
    run.events_path.symlink_to(outside.events_path)
    with pytest.raises(UserError, match="leads out"):
        ask()
