"""The detector, on simulated cards and on logs that hold only the documented fields."""

import dataclasses
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulated_card import Job, Machine, Model
from benchmarks.stalls import drawn
from trainer_core.monitor.detector import episodes_in
from trainer_core.monitor.telemetry import Sample, sample_from

HEALTHY = {"power_w": 385, "clock_mhz": 2500, "load_pct": 99, "memory_load_pct": 37, "temp_c": 70, "spill_mib": 80}
STALLED = HEALTHY | {"power_w": 240, "clock_mhz": 3100, "memory_load_pct": 4}
IDLE = HEALTHY | {"power_w": 30, "clock_mhz": 200, "load_pct": 0, "memory_load_pct": 0}
SENSORS = (*HEALTHY, "other_pct")


def log(*spells, **always):
    """A sample a second. Each spell is its seconds, what a step takes in it, and its readings."""
    samples, step, step_s, done, since = [], 0, None, 0.0, 0
    noise = random.Random(0)
    for seconds, pace, readings in spells:
        for _ in range(seconds):
            t = len(samples)
            if readings.get("phase", "train") not in ("train", "render"):
                since += 1
            elif (done := done + 1 / pace) >= 0.999:
                step, step_s, done, since = step + 1, t - since, 0.0, t
            noisy = {k: v * noise.gauss(1, 0.02) if k in HEALTHY else v for k, v in readings.items()}
            samples.append(sample_from({"t": t, "phase": "train", "step": step, "step_s": step_s} | noisy | always))
    return samples


def kinds(samples):
    return [episode.kind for episode in episodes_in(samples)]


def between(readings, pace, seconds=300, **always):
    return log((300, 9, HEALTHY), (seconds, pace, readings), (300, 9, HEALTHY), **always)


@pytest.mark.parametrize(
    ("kind", "pace", "readings"),
    [
        ("stall", 72, STALLED),
        ("stall", 118, STALLED),
        ("stall", 26, STALLED | {"other_pct": 25}),
        ("spill", 150, STALLED | {"spill_mib": 900}),
        ("spill", 150, STALLED | {"vram_mib": 21000, "resident_mib": 15000}),
        ("spill", 30, HEALTHY | {"spill_mib": 900, "power_w": 330, "memory_load_pct": 25}),
        ("thermal", 13, HEALTHY | {"power_w": 260, "clock_mhz": 1700, "temp_c": 108, "memory_load_pct": 25}),
        ("thermal", 13, HEALTHY | {"power_w": 260, "clock_mhz": 1700, "throttled": True}),
        ("contention", 18, HEALTHY | {"other_pct": 45}),
        ("contention", 72, STALLED | {"other_pct": 80}),
        ("hang", 1e9, IDLE),
        ("hang", 1e9, IDLE | {"load_pct": 100}),
        ("hang", 1e9, STALLED),
    ],
)
def test_each_cause_is_told_from_the_others(kind, pace, readings):
    (episode,) = episodes_in(between(readings, pace))
    assert episode.kind == kind
    assert (episode.start, episode.end) == (pytest.approx(300, abs=10), pytest.approx(600, abs=10))
    assert kind == "hang" or episode.called <= 330


@pytest.mark.parametrize(
    ("pace", "readings"),
    [
        *((1e9, STALLED | {"phase": phase}) for phase in ("encode", "load", "probe", "warmup", "save", "burst")),
        (30, HEALTHY),  # a larger bucket
        (9, STALLED),  # whatever the sensors say, steps are on time
        (9, HEALTHY | {"temp_c": 101}),
        (9, HEALTHY | {"spill_mib": 4000}),
        (9, HEALTHY | {"other_pct": 30}),
        (11, HEALTHY | {"power_w": 290, "clock_mhz": 2050, "memory_load_pct": 30}),  # a lowered power limit
        (9, {}),
        (9, dict.fromkeys(HEALTHY, -1)),
    ],
)
def test_what_is_no_fault(pace, readings):
    assert kinds(between(readings, pace)) == []


@pytest.mark.parametrize("known", [{}, {"power_limit_w": 400}, {"full_power_w": 385}, {"phase": "render"}])
def test_a_run_that_starts_stalled(known):
    first, second = episodes_in(log((400, 80, STALLED), (200, 9, HEALTHY), (100, 80, STALLED), **known))
    assert (first.kind, first.start, first.end) == ("stall", pytest.approx(0, abs=1), pytest.approx(400, abs=5))
    assert (second.kind, second.end) == ("stall", None)
    assert max(first.called, second.called - 600) <= 30


@pytest.mark.parametrize(
    ("pace", "known"), [(80, {"streams": True}), (80, {"power_limit_w": 250}), (80, {"full_power_w": 250}), (1, {})]
)
def test_a_start_that_only_looks_stalled(pace, known):
    assert kinds(log((400, pace, STALLED), **known)) == []


def test_spill_from_the_start_is_not_confused_with_pinned_memory():
    spell = 100, 200, STALLED | {"spill_mib": 3000}
    assert (kinds(log(spell)), kinds(log(spell, pins_ram=True))) == (["spill"], ["stall"])


def test_memory_that_was_never_resident_is_no_spill():
    assert kinds(between(STALLED, 72, vram_mib=21000, resident_mib=19000)) == ["stall"]


def test_without_sensors_step_times_warn_but_name_no_cause():
    assert kinds(log((300, 9, {}), (300, 72, {}), (300, 9, {}))) == ["slow"]
    assert kinds(log((300, 9, {}), (300, 18, {}), (300, 9, {}), tokens=1536)) == ["slow"]
    assert kinds(log((300, 9, {"tokens": 1536}), (300, 40, {"tokens": 4608}))) == []


def test_a_card_that_works_as_hard_for_slower_steps_is_shared():
    assert kinds(between(HEALTHY, 18, tokens=1536)) == ["contention"]


def test_slow_heating_is_not_taken_for_the_usual():
    spells = [(60, 9, HEALTHY | {"clock_mhz": 2500 - 40 * minute, "temp_c": 80 + minute}) for minute in range(25)]
    assert kinds(log(*spells)) == ["thermal"]


def test_sleep_and_a_clock_set_back_are_no_hang():
    samples = log((300, 9, HEALTHY))
    for shift in (8 * 3600, 100, -3600):
        assert kinds(samples[:150] + [each._replace(t=each.t + shift) for each in samples[150:]]) == []


def test_a_render_that_counts_no_steps_is_no_hang():
    samples = log((300, 9, HEALTHY))
    assert kinds(samples + [samples[-1]._replace(t=t, phase="render") for t in range(300, 600)]) == []


def test_an_episode_ends_with_the_work():
    (episode,) = episodes_in(log((100, 9, HEALTHY), (100, 72, STALLED), (300, 9, IDLE | {"phase": None})))
    assert (episode.end, episode.ending) == (199, "cut short")


def test_a_much_larger_render_is_no_hang():
    assert kinds(log((100, 2, {"tokens": 1000}), (900, 200, {"tokens": 30_000}), phase="render")) == []


def test_a_silent_start_is_a_hang_only_after_half_an_hour():
    assert [kinds(log((seconds, 9, IDLE | {"phase": "warmup"}), reports=3)) for seconds in (1700, 1900)] == [
        [],
        ["hang"],
    ]


@pytest.mark.parametrize("every", [2, 5])
def test_a_sparser_log_gives_the_same_episode(every):
    (episode,) = episodes_in(between(STALLED, 72)[::every])
    assert (episode.kind, episode.start) == ("stall", pytest.approx(300, abs=10))


@given(st.floats(0.1, 3), st.floats(0.3, 2))
@settings(max_examples=5)
def test_the_cards_own_scale_does_not_matter(power, clock):
    samples = between(STALLED, 72, 100)
    scaled = [each._replace(power_w=each.power_w * power, clock_mhz=each.clock_mhz * clock) for each in samples]
    assert episodes_in(scaled) == episodes_in(samples)


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize(("fault", "slowdown"), [("stall", 8), ("spill", 20), ("thermal", 1.4), ("contention", 2)])
def test_on_cards_drawn_at_random(seed, fault, slowdown):
    model, job = drawn(seed)
    machine = Machine(model, dataclasses.replace(job, steps=30, stalls=()), seed, rescue="off").run()
    began = machine.t
    machine.begin(fault, slowdown)
    machine.train(8 if slowdown < 3 else 2).begin(None, 1)
    (episode,) = episodes_in(machine.train(15).samples)
    assert (episode.kind, episode.start, bool(episode.end)) == (fault, pytest.approx(began, abs=10), True)
    assert fault != "stall" or episode.called - began <= 30


@pytest.mark.parametrize("missing", SENSORS)
def test_any_one_sensor_may_be_missing(missing):
    machine = Machine(Model(missing=(missing,)), Job(steps=50, stalls=(30,)), 0).run()
    assert (kinds(machine.samples), machine.fault) == (["stall"], None)


values = st.one_of(
    st.none(), st.sampled_from([0, 1, 4, 100, 385, 1e14]), st.floats(), st.booleans(), st.text(max_size=2)
)
phases = st.sampled_from(["train", "render", "load", "warmup", "burst", None])
spells = st.tuples(st.sampled_from([1, 1, 1, 7, 0, -9, 500]), st.integers(1, 40), phases)


@given(st.lists(st.tuples(spells, st.dictionaries(st.sampled_from(Sample._fields[2:]), values)), max_size=8))
def test_any_samples_give_well_formed_episodes(spells):
    samples, t = [], 10_000
    for (gap, count, phase), fields in spells:
        samples += [sample_from(STALLED | fields | {"t": (t := t + gap), "phase": phase}) for _ in range(count)]
    found = episodes_in(samples)
    assert found == episodes_in(samples)
    assert all(each.start <= each.called and (each.end is None or each.start <= each.end) for each in found)
    json.dumps([dataclasses.astuple(each) for each in found], allow_nan=False)
