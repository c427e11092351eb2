"""Every duration that the monitor goes by, in seconds."""

SAMPLE_S = 1.0
SMOOTHING_S = 4.5
"""Sensors are judged by their median over this long: a Radeon's power reading can spike to 570 W."""
STALE_S = 5.0
"""A reading this old is unknown."""
GAP_S = 30.0
"""Between two samples: the machine slept, or the log was cut."""
BREAK_S = 120.0
"""With nothing to judge for this long, what was seen before no longer counts."""
BASELINE_BLOCK_S = 10.0

SIGN_S, CONFIRMED_SIGN_S = 20.0, 10.0
"""How long the sensors must show a cause: by themselves, and when the step is late too."""
FAST_STEP_S = 1.5
"""No stalled FLUX.2 step is as short as this. A model that is may simply be too small to load the card."""
SLOW_S = 30.0
"""Of slow steps in a row, before they are reported with no cause."""
HANG_S = 120.0
SILENCE_S = 1800.0
"""A hang where there is no step time to go by: in loading, compiling and saving."""
HUNG_STOP_S = 180.0
"""For a worker that seemed hung to end its step and save."""

BURST_S = 25.0
BURST_REPORT_S = 0.5
DUD_S = 1.5
"""From a burst's first report to its verdict."""
BURST_START_S = 60.0
"""For importing torch from a cold disk."""
COOL_DOWN_S = 60.0
SETTLED_S = 600.0
"""Of healthy work, after which earlier restarts are forgotten."""

PREVENTIVE_DELAY_S = 60.0
PREVENTIVE_GAP_S = 300.0
"""Frequent checkpoints must not turn the run into one long burst."""
PRONE_S = 30 * 86400.0
"""How long a card counts as one that has stalled. A newer driver may have cured it."""
KEEP_AWAKE_S = 2.0
LINGER_S = 30.0
"""The watch goes on between renders, so that a series of short ones is judged as one."""
