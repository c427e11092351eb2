"""What the watch does about a fault, on a simulated clock."""

import dataclasses
import itertools

import pytest

from benchmarks.simulated_card import RADEON, Job, Machine, Model
from benchmarks.stalls import PUBLISHED, healthy_day
from trainer_core.monitor import timing
from trainer_core.monitor.card import BURST_BYTES, burst_room
from trainer_core.monitor.history import History, Pace, load_history, save_history
from trainer_core.settings import Settings

OTHERS = [{"system": "linux"}, {"integrated": True}, {"vendor": "NVIDIA"}]


def run(model=None, card=RADEON, settings=None, seed=0, **job):
    return Machine(model or Model(), Job(**job), seed, card, **settings or {}).run()


def reasons(machine):
    return [burst["reason"] for burst in machine.said("burst") if not burst["dud"]]


def test_the_published_run_loses_under_five_percent():
    machine = Machine(Model(), PUBLISHED, seed=1000).run()
    assert len(machine.stalled_at) == 8
    assert max(machine.delays()) <= 30
    assert machine.lost_share < 0.05
    assert sum("Speed is back" in note["message"] for note in machine.said("note")) == 8
    assert any(burst.is_dud for burst in machine.bursts)
    assert all(burst.ends_at - burst.computes_at <= 5 for burst in machine.bursts if burst.is_dud)
    assert all(after.computes_at >= before.ends_at for before, after in itertools.pairwise(machine.bursts))


def test_a_noisy_healthy_day_fires_no_burst():
    day = healthy_day(Model(noise=0.09, glitches=0.06), Job(buckets=(0.5, 1, 2)), seed=1000)
    assert (day.bursts, day.events) == ([], [])


@pytest.mark.parametrize("other", OTHERS)
def test_other_cards_are_only_watched_unless_rescue_is_forced(other):
    card = dataclasses.replace(RADEON, **other)
    machine = run(card=card, steps=40, stalls=(30,))
    assert (machine.bursts, machine.restarts, burst_room(card, Settings())) == ([], 0, 0)
    assert "set rescue to on" in machine.said("verdict")[0]["message"]
    assert reasons(run(card=card, settings={"rescue": "on"}, steps=40, stalls=(30,))) == ["rescue"]
    assert burst_room(card, Settings(rescue="on")) == burst_room(card, Settings(preventive_bursts="on")) == BURST_BYTES


def test_rescue_off_does_nothing_but_warn():
    machine = run(settings={"rescue": "off"}, steps=40, stalls=(30,), save_every=35)
    assert (machine.bursts, machine.restarts, len(machine.said("verdict"))) == ([], 0, 1)
    assert (burst_room(RADEON, Settings(rescue="off")), burst_room(RADEON, Settings())) == (0, BURST_BYTES)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("auto", ["rescue", "preventive"]),
        ("off", ["rescue"]),
        ("on", ["preventive", "preventive", "rescue", "preventive"]),
    ],
)
def test_preventive_bursts_begin_once_the_card_has_stalled(setting, expected):
    machine = run(settings={"preventive_bursts": setting}, steps=180, save_every=80, stalls=(110,), duds=0)
    assert reasons(machine) == expected


def test_preventive_bursts_come_a_minute_after_the_start_and_each_checkpoint():
    machine = Machine(Model(), Job(steps=90, save_every=60, duds=0), 0)
    machine.watch.history.stalled_at = machine.t - 86400
    phases = [(sample.t, sample.phase) for sample in machine.run().samples]
    resumed = [
        t for (_, before), (t, now) in itertools.pairwise(phases) if now == "train" and before in ("warmup", "save")
    ]
    assert [burst["start"] for burst in machine.said("burst")] == [pytest.approx(t + 60, abs=2) for t in resumed]


def test_frequent_checkpoints_do_not_become_one_long_burst():
    assert run(settings={"preventive_bursts": "on"}, steps=300, save_every=2).lost_share < 0.1


@pytest.mark.parametrize("job", [{"cures": 0}, {"duds": 1}])
def test_when_bursts_fail_a_restart_follows(job):
    machine = run(steps=60, stalls=(30,), **job)
    assert (machine.restarts, machine.fault) == (1, None)
    assert "Speed is back" in machine.said("note")[-1]["message"]
    rescues = [burst for burst in machine.said("burst") if burst["reason"] == "rescue"]
    pauses = [after["start"] - before["end"] for before, after in itertools.pairwise(rescues)]
    assert [pause >= timing.COOL_DOWN_S for pause in pauses if pause] == [True]


def test_it_stops_trying_when_nothing_helps_and_says_so():
    machine = run(steps=130, save_every=50, stalls=(30,), cures=0, restarts_cure=False, slowdown=(8, 8))
    assert (reasons(machine), machine.restarts) == (5 * ["rescue"], 3)
    assert "stopped trying" in machine.said("verdict")[-1]["message"]
    assert machine.step == 130
    machine.begin(None, 1)
    machine.train(10).begin("stall", 8)
    assert len(reasons(machine.train(3))) > 5


@pytest.mark.parametrize(("fault", "restarts"), [("spill", 1), ("thermal", 0), ("contention", 0)])
def test_no_other_fault_gets_a_burst(fault, restarts):
    machine = run(steps=30, restarts_cure=False)
    machine.begin(fault, 20 if fault == "spill" else 1.6)
    machine.train(12)
    assert (machine.bursts, machine.restarts, machine.watch.history.stalled_at) == ([], restarts, 0)
    assert {verdict["kind"] for verdict in machine.said("verdict")} == {fault}


def test_a_hung_worker_is_restarted_on_any_card():
    machine = run(card=dataclasses.replace(RADEON, vendor="NVIDIA"), steps=30)
    machine.begin("hang", 1e9)
    assert (machine.train(5).restarts, machine.bursts) == (1, [])


def test_a_card_that_just_looks_stalled_is_cleared_by_one_burst():
    machine = run(Model(memory_pct=(5, 9)), steps=300, duds=0)
    assert (reasons(machine), machine.restarts, machine.watch.history.stalled_at) == (["rescue"], 0, 0)
    assert "was not" in machine.said("verdict")[-1]["message"]


class Light(Machine):
    """Healthy work that leaves the memory idle and draws well under what a burst does."""

    def readings(self):
        readings = super().readings()
        if readings["power_w"] and not self.watch.is_bursting and not self.fault:
            readings["power_w"] *= 0.75
        return readings


def render(machine, pictures):
    """Whether it ran to its end."""
    for _ in range(pictures):
        machine.tell("sampler", work="a model", tokens=1024, streams=False)
        for step in range(20):
            began = machine.t
            machine.work(5)
            machine.tell("step", step=step + 1, step_s=machine.t - began if step else None, tokens=1024)
            if machine.watch.order:
                return False
        machine.tell("end")
        machine.work(2, on_gpu=False)
    return True


@pytest.mark.parametrize(("kind", "bar"), [(Light, 0.2), (Machine, 2)])
def test_healthy_work_that_looks_stalled_is_accepted_after_one_restart_and_remembered(kind, bar):
    model = Model(memory_pct=(5, 9), bar=bar)
    first = kind(model, Job(steps=150, duds=0), 0).run()
    assert (first.restarts, first.watch.history.stalled_at, len(first.bursts) <= 8) == (1, 0, True)
    assert "taken as the usual" in first.said("verdict")[-2]["message"]
    assert not any("Speed is back" in note["message"] for note in first.said("note"))
    second = kind(model, Job(steps=60, duds=0), 1)
    second.watch.history = first.watch.history
    assert (second.run().bursts, second.events) == ([], [])
    second.begin("stall", 8)
    assert second.train(1).said("verdict")[0]["kind"] == "stall"


def test_a_render_is_skipped_only_for_a_stall_that_a_healthy_pace_proves():
    light = Light(Model(memory_pct=(5, 9)), Job(duds=0), 0)
    assert (render(light, 8), len(light.bursts), light.watch.history.stalled_at) == (True, 2, 0)
    for fault, goes_on in [("stall", False), ("spill", True)]:
        machine = Machine(Model(), Job(duds=0, cures=0), 0)
        render(machine, 1)
        machine.begin(fault, 8)
        assert (render(machine, 1), len(machine.bursts)) == (goes_on, 0 if goes_on else 3)


@pytest.mark.parametrize("evidence", ["its own products", "an earlier run's pace"])
@pytest.mark.parametrize(("missing", "streams"), [(("memory_load_pct",), False), ((), True)])
def test_a_stalled_start_that_the_sensors_cannot_tell(evidence, missing, streams):
    job = Job(steps=30, streams=streams, slowdown=(8, 8), measures_rate=evidence == "its own products")
    machine = Machine(Model(missing=missing), dataclasses.replace(job, stalls=(0,)), 0)
    if not job.measures_rate:
        machine.watch.history = Machine(machine.model, job, 1).run().watch.history
    assert (reasons(machine.run())[0], machine.fault, machine.restarts) == ("rescue", None, 0)
    assert machine.delays()[0] <= (30 if job.measures_rate else 130)
    assert machine.watch.history.stalled_at


def test_a_stalled_start_that_nothing_cures_is_not_accepted():
    machine = run(steps=40, stalls=(0,), cures=0, restarts_cure=False, slowdown=(8, 8))
    assert (machine.restarts, machine.watch.history.paces) == (3, {})
    assert "stopped trying" in machine.said("verdict")[-1]["message"]


def test_a_leaner_plan_or_other_arithmetic_is_no_fault():
    machine = run(steps=30)
    plan = {"storage": "qint4", "micro_batch": 1, "recompute": True, "parked": 0, "optimizer_in_ram": False}
    machine.tell("plan", streamed=["single_blocks.0"], **plan)
    machine.begin("stall", 3)  # which is how streaming looks
    machine.train(20).tell("probe", shortcuts=["int8"])
    machine.begin("stall", 6)
    assert machine.train(20).events == []


def test_a_small_model_does_not_set_the_cards_full_power():
    assert run(Model(power_w=90, memory_pct=(1, 3)), steps=600, step_s=0.3).watch.history.full_power_w == 0
    assert run(steps=30).watch.history.full_power_w == pytest.approx(385, rel=0.05)


def test_a_burst_that_hangs_is_killed_at_its_deadline():
    machine = run(steps=33, stalls=(30,), burst_start_s=1e6, slowdown=(8, 8))
    assert "did not end in time" in (first := machine.said("burst")[0])["message"]
    assert first["end"] - first["start"] <= timing.BURST_START_S + timing.BURST_S + 1
    assert not machine.bursts[0].is_alive


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"stalled_at": null}', b'{"other": 1}', b"\xff"])
def test_a_damaged_history_is_an_empty_one(tmp_path, content):
    history = History(5, 385, 77, {"work": Pace(9, 1536, False)})
    save_history(history, path := tmp_path / "new" / "card.json")
    assert load_history(path) == history
    path.write_bytes(content)
    assert load_history(path) == History()
