"""What one smoothed sample looks like, beside the card's usual values. `usual` is None until some are learnt.

A stalled RX 7900 XTX shows 0.57 to 0.68 of its usual power, a tenth of its memory activity and 1.24 times its clock.
"""

from .telemetry import Sample

BUSY_PCT = 85
IDLE_POWER, LOW_POWER, FULL_POWER = 0.3, 0.8, 0.9
LOW_MEMORY_SHARE, LOW_MEMORY_PCT = 0.5, 12
LOW_CLOCK, HIGH_CLOCK = 0.88, 1.1
WARM_C, HOT_C = 78, 100
SPILL_MIB, FIRST_SPILL_MIB = 256, 1024
OTHER_PCT, HEAVY_OTHER_PCT = 20, 50


def _share(sample: Sample, usual: Sample | None, sensor: str) -> float | None:
    value, reference = getattr(sample, sensor), usual and getattr(usual, sensor)
    return value / reference if value is not None and reference else None


def _is_busy(sample: Sample) -> bool:
    return sample.load_pct is None or sample.load_pct >= BUSY_PCT


def is_starved(sample: Sample, usual: Sample | None, is_late: bool) -> bool:
    """Busy at full clock, yet getting little done."""
    power, clock, memory = (_share(sample, usual, name) for name in ("power_w", "clock_mhz", "memory_load_pct"))
    if not _is_busy(sample) or (clock is not None and clock < LOW_CLOCK):
        return False
    if power is None and memory is None:
        return bool(sample.slow_products) or _is_starved_from_the_start(sample, is_late)
    if power is not None and power < IDLE_POWER:  # some drivers report full load while the card is idle
        return False
    races = (clock or 0) >= HIGH_CLOCK
    if memory is None or (usual and has_idle_memory(usual)):
        return power is not None and power <= (FULL_POWER if races else LOW_POWER)
    return memory <= LOW_MEMORY_SHARE and (power is None or power <= FULL_POWER or races)


def _is_starved_from_the_start(sample: Sample, is_late: bool) -> bool:
    full = sample.full_power_w or sample.power_limit_w
    power = sample.power_w / full if full and sample.power_w is not None else None
    if sample.load_pct is None or (power is not None and not IDLE_POWER <= power <= LOW_POWER):
        return False
    if sample.memory_load_pct is None:
        return is_late and power is not None
    return has_idle_memory(sample) and (is_late or is_fully_sensed(sample, None))


def has_idle_memory(sample: Sample) -> bool:
    return sample.memory_load_pct is not None and sample.memory_load_pct <= LOW_MEMORY_PCT


def is_fully_sensed(sample: Sample, usual: Sample | None) -> bool:
    """Whether the sensors can call a stall without a late step. Weights streamed from RAM starve a card by design."""
    always_looks_so = has_idle_memory(usual) if usual else sample.streams or sample.looks_stalled
    return sample.load_pct is not None and sample.memory_load_pct is not None and not always_looks_so


def is_working_hard(sample: Sample, usual: Sample | None) -> bool:
    power, clock = _share(sample, usual, "power_w"), _share(sample, usual, "clock_mhz")
    return _is_busy(sample) and (power or 0) >= FULL_POWER and (clock is None or clock >= LOW_CLOCK)


def _evicted_mib(sample: Sample | None) -> float | None:
    """What torch holds on the card, less what Windows finds there."""
    if sample is None or not sample.vram_mib or sample.resident_mib is None:
        return None
    return max(0, sample.vram_mib - sample.resident_mib)


def is_spilling(sample: Sample, usual: Sample | None) -> bool:
    def has_grown(now: float | None, before: float | None) -> bool:
        return now is not None and now > (FIRST_SPILL_MIB if before is None else before + SPILL_MIB)

    usual_spill = usual.spill_mib if usual else None
    can_tell = usual_spill is not None or not sample.pins_ram  # the driver counts pinned buffers as spill
    return has_grown(_evicted_mib(sample), _evicted_mib(usual)) or (
        can_tell and has_grown(sample.spill_mib, usual_spill)
    )


def is_overheating(sample: Sample, usual: Sample | None) -> bool:
    """Heat counts only when it costs clock speed: a Radeon's hot spot runs at 95 C when all is well."""
    temp, clock = sample.temp_c or 0, _share(sample, usual, "clock_mhz")
    at_limit = temp >= (sample.temp_limit_c - 3 if sample.temp_limit_c else HOT_C)
    if clock is None:
        return _is_busy(sample) and at_limit and bool(sample.throttled or sample.temp_limit_c)
    warmer = not sample.temp_limit_c and temp >= max(WARM_C, ((usual and usual.temp_c) or 0) + 3)
    recovered = (_share(sample, usual, "power_w") or 0) > 1.15  # from a stall that was taken for the usual
    return _is_busy(sample) and clock < LOW_CLOCK and not recovered and bool(at_limit or warmer or sample.throttled)


def is_shared(sample: Sample, least_pct: float = OTHER_PCT) -> bool:
    return (sample.other_pct or 0) >= least_pct
