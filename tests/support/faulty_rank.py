"""The command line, with small parcels, and with a rank 1 that has less memory and fails in mid-pass.

From step 2 it runs out of memory until it recomputes, and from step 5 its hand-written backward pass fails.
If HANGS names a file, it makes that file and hangs in step 4.
"""

import os
import sys
import threading
from pathlib import Path

import torch

from trainer_core.cli import main
from trainer_core.model.regions import EAGER
from trainer_core.ranks import gradients, link
from trainer_core.train.feed import Feed

send, at, now = gradients.GradientSum._send, Feed.at, {}


def noting_the_step(feed, step):
    now.update(learner=feed._learner, step=step)
    if step == 4 and "HANGS" in os.environ:
        Path(os.environ["HANGS"]).touch()
        threading.Event().wait()
    return at(feed, step)


def send_or_fail(self, parcel):
    learner, step = now["learner"], now["step"]
    # Two parcels have gone while the first layer still lacks its gradient, which shows the overlap too.
    if len(self._sent) == 2 and not self._buffers.tensors[1].grad.any() and torch._C._current_graph_task_id() >= 0:
        if step >= 2 and not learner.plan.recompute:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if step >= 5 and learner.regions is not EAGER:
            raise RuntimeError("a kernel failed")
    send(self, parcel)


gradients.PARCEL_BYTES, link.STOP_WAIT_S = 8192, 1
if os.environ["RANK"] == "1":
    sys.argv += ["--vram", "3"]
    gradients.GradientSum._send, Feed.at = send_or_fail, noting_the_step
sys.exit(main())
