"""The sensors and a burst on a real card."""

import os

import torch
from support.gpu import GPU_MARKS
from support.waiting import wait_for

from trainer_core.monitor.card import BURST_BYTES
from trainer_core.monitor.helpers import Sensors, start_burst
from trainer_core.train.product_rate import product_rate
from trainer_core.train.watched import card_of

pytestmark = GPU_MARKS


def test_the_sensors_are_those_of_the_card_that_computes():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    sensors = Sensors(card_of(device), os.getpid())

    def busy_readings():
        product_rate(device, 1)
        return (readings := sensors.read()).get("load_pct", 0) > 80 and readings

    try:
        readings = wait_for(busy_readings, 30)
    finally:
        sensors.close()
    assert 10 < readings["power_w"] < 1500
    assert 300 < readings["clock_mhz"] < 4000
    assert 10 < readings["temp_c"] < 120
    assert readings.get("other_pct", 0) < 50


def test_a_burst_fits_its_room_and_reports_a_healthy_rate():
    torch.cuda.empty_cache()
    held = torch.empty(max(0, torch.cuda.mem_get_info()[0] - BURST_BYTES), dtype=torch.uint8, device="cuda")
    burst = start_burst(card_of(held.device))
    wait_for(lambda: burst.outcome() is not None)
    del held
    torch.cuda.empty_cache()
    assert burst.outcome() == ""
    assert burst.reports[-1]["tflops"] > burst.reports[-1]["least_tflops"] > 0
