"""The pack's routes on ComfyUI's server. Files are read in threads, so that the server never waits for a disk."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

from aiohttp import web
from server import PromptServer

from ..trainer_core.errors import UserError
from ..trainer_core.panel.shelf import RunShelf
from .folders import runs_folder
from .run_forecast import forecast_run
from .uploads import get_upload_targets, store_in_dataset

Handler = Callable[[web.Request], Awaitable[web.Response]]


async def _resolve_upload_targets(request: web.Request) -> web.Response:
    names = [str(name) for name in await request.json()]
    targets = await asyncio.to_thread(get_upload_targets, request.query.get("folder", ""), names)
    return web.json_response({"targets": targets})


async def _put_in_dataset(request: web.Request) -> web.Response:
    query = request.query
    place = query.get("folder", ""), query.get("name", ""), query.get("replace") == "true"
    await asyncio.to_thread(store_in_dataset, *place, await request.read())
    return web.json_response({})


async def _get_run(request: web.Request) -> web.Response:
    query = request.query
    asked = query.get("name"), query.get("run", ""), query.get("view", "loss"), query.get("cursor", "")
    span = float(query.get("since", "-inf")), float(query.get("until", "inf"))
    return web.json_response(await asyncio.to_thread(RunShelf(runs_folder()).state, *asked, *span))


async def _forecast_run(request: web.Request) -> web.Response:
    prompt = await request.json()
    query = request.query
    forecast = await asyncio.to_thread(forecast_run, prompt, query.get("node", ""), query.get("run", ""))
    return web.json_response(dataclasses.asdict(forecast))


async def _ask_run(request: web.Request) -> web.Response:
    """A PUT, which no link, picture or form on another site can send."""
    asked = request.query.get("run", ""), request.query.get("action", "")
    await asyncio.to_thread(RunShelf(runs_folder()).ask, *asked)
    return web.json_response({})


async def _get_preview(request: web.Request) -> web.Response:
    asked = request.query.get("run", ""), request.query.get("file", ""), "thumbnail" in request.query
    body, media_type = await asyncio.to_thread(RunShelf(runs_folder()).picture, *asked)
    # The page puts the time of the render in the address, so a picture that is rendered again is fetched again.
    return web.Response(body=body, content_type=media_type, headers={"Cache-Control": "private, max-age=86400"})


def _refusing(handler: Handler) -> Handler:
    async def serve(request: web.Request) -> web.Response:
        try:
            return await handler(request)
        except (UserError, OSError, ValueError) as error:
            return web.json_response({"error": str(error)}, status=400)

    return serve


def add_routes() -> None:
    for method, path, handler in (
        ("PUT", "dataset/targets", _resolve_upload_targets),
        ("PUT", "dataset", _put_in_dataset),
        ("GET", "run", _get_run),
        ("PUT", "run/forecast", _forecast_run),
        ("PUT", "run/request", _ask_run),
        ("GET", "run/preview", _get_preview),
    ):
        PromptServer.instance.routes.route(method, f"/flux2_trainer/{path}")(_refusing(handler))
