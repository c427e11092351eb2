"""Telemetry files, and `diagnose` on them as they reach us."""

import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.training import cli, refusal

from benchmarks.simulated_card import Job, Machine, Model
from trainer_core.errors import UserError
from trainer_core.monitor.diagnosis import diagnose
from trainer_core.monitor.telemetry import Log, Sample, TelemetryFile


@pytest.fixture(scope="module")
def machine():
    return Machine(Model(), Job(steps=50, stalls=(0, 30)), 0).run()


@pytest.fixture(scope="module")
def clean(machine, tmp_path_factory):
    file = TelemetryFile(tmp_path_factory.mktemp("run") / "telemetry.jsonl")
    for sample in machine.samples:
        file.append(sample, card="Radeon")
    return file.path


def test_a_log_replays_to_what_was_said_live(capsys, machine, clean):
    result = cli(capsys, "diagnose", clean)
    live = [(each["kind"], each["start"], each["end"]) for each in machine.said("verdict") if each["end"]]
    assert [(each["kind"], each["start"], each["end"]) for each in result["episodes"]] == live
    assert (len(live), result["card"], result["unreadable"]) == (2, "Radeon", 0)
    assert "stall at 0:01:0" in result["report"]


@pytest.mark.parametrize(
    "sent",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: "Grüße, here is my log:\n\n".encode("cp1252") + textwrap.indent(text, "> ").encode(),
        lambda text: "\r\n".join(textwrap.fill(line, 72) for line in text.splitlines()).encode(),
        lambda text: json.dumps([json.loads(line) for line in text.splitlines()], indent=2).encode(),
        lambda text: text[40:-40].encode(),
        lambda text: text.encode() + bytes(5000),  # what a power cut leaves
        lambda text: text.replace('"temp_c": 88', '"temp_c": NaN, "new": {"a": [1]}').encode(),
    ],
)
def test_a_log_as_users_send_it(clean, tmp_path, sent):
    (tmp_path / "log.txt").write_bytes(sent(clean.read_text()))
    assert diagnose(tmp_path / "log.txt")["episodes"] == diagnose(clean)["episodes"]


def test_a_log_that_ends_in_a_stall(clean, tmp_path):
    lines = clean.read_text().splitlines()[:85]
    (tmp_path / "telemetry.jsonl").write_text("\n".join(lines)[:-9])
    result = diagnose(tmp_path)
    (episode,) = result["episodes"]
    assert (episode["ongoing"], episode["end"], result["unreadable"]) == (True, json.loads(lines[-2])["t"], 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a file"),
        (b"", "holds no samples"),
        (b"t,power_w\n1,385\n", "holds no samples"),
        (b'{"t": "noon"}', "holds no samples"),
        (b'{"a":[' * 2000, "holds no samples"),
        (b'{"event": "step", "t": 1, "step": 1}', "holds a run's events"),
        (b'{"t": 1, "version": 2}', "newer version"),
    ],
    ids=range(7),
)
def test_what_is_no_log_is_refused_by_name(capsys, tmp_path, content, message):
    if content is not None:
        (tmp_path / "sent.jsonl").write_bytes(content)
    said = refusal(capsys, "diagnose", tmp_path / "sent.jsonl")
    assert (message in said, "sent.jsonl" in said) == (True, True)


def test_a_huge_file_that_is_no_log_is_not_read_to_its_end(tmp_path):
    (tmp_path / "model").write_bytes(bytes(2**21) + b'{"t": 1}')
    with pytest.raises(UserError, match="no samples"):
        diagnose(tmp_path / "model")


@given(st.integers(0, 150_000), st.binary(max_size=30))
@settings(max_examples=15)
def test_damage_costs_only_the_line_that_it_is_in(clean, machine, position, junk):
    data = clean.read_bytes()
    position = 3 + position % len(data)
    (damaged := clean.with_name("damaged")).write_bytes(data[:position] + junk + data[position:])
    assert len(set(machine.samples) - set(Log(damaged))) <= 1


def test_a_log_outside_a_run_does_not_grow_without_bound(tmp_path):
    file = TelemetryFile(tmp_path / "telemetry.jsonl", most_bytes=1000)
    for t in range(500):
        file.append(Sample(t, "render"), card="Radeon")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200
    older, newer = Log(tmp_path / "telemetry.old.jsonl"), Log(file.path)
    times = [sample.t for sample in (*older, *newer)]
    assert (times, newer.card) == (list(range(500 - len(times), 500)), "Radeon")
