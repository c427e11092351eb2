"""Routes that put the tests' stalling card into the running ComfyUI, and take it out again."""

import importlib.util
import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from aiohttp import web
from comfy import model_management as memory
from comfy.ldm.flux.model import Flux
from server import PromptServer

plugged = ExitStack()


def loaded(name):
    return next(module for key, module in list(sys.modules.items()) if key.endswith(name))


def assign(target, name, value):
    plugged.enter_context(mock.patch.object(target, name, value))


@PromptServer.instance.routes.post("/probe/card")
async def plug_in(request):
    folder, forward = Path(await request.text()), Flux.forward_orig
    spec = importlib.util.spec_from_file_location(
        "stalling", Path(__file__).resolve().parents[2] / "support/stalling.py"
    )
    spec.loader.exec_module(stalling := importlib.util.module_from_spec(spec))

    load, empty = memory.load_models_gpu, memory.soft_empty_cache

    decode = (vae := loaded("nodes.demo").ToyVae).decode

    def state():
        return json.loads((folder / "state.json").read_text())

    def slowly(*arguments, **options):
        time.sleep(state()["step_s"])
        return forward(*arguments, **options)

    def decode_when_allowed(*arguments):
        while state().get("decoding_waits"):
            time.sleep(0.02)
        return decode(*arguments)

    def load_and_tell(*arguments, **options):
        with (folder / "reserves").open("a") as file:
            print(memory.extra_reserved_memory(), file=file)
        return load(*arguments, **options)

    def empty_unless_lost(*arguments, **options):
        if state().get("lost"):
            raise RuntimeError("HIP error: an illegal memory access was encountered")
        return empty(*arguments, **options)

    await take_out(request)
    stalling.plug_in(folder, loaded("trainer_core.monitor"), assign)
    assign(Flux, "forward_orig", slowly)
    assign(vae, "decode", decode_when_allowed)
    assign(memory, "load_models_gpu", load_and_tell)
    assign(memory, "soft_empty_cache", empty_unless_lost)
    plugged.enter_context(mock.patch.dict(os.environ, PYTHONPATH=str(folder)))
    return web.Response()


@PromptServer.instance.routes.delete("/probe/card")
async def take_out(request):
    loaded("nodes.watching").shared_watchdog().close()
    loaded("nodes.watching").shared_watchdog.cache_clear()
    plugged.close()
    return web.Response()
