"""The OpenAI-style server through which agents call the model. A key names the episode."""

import asyncio
import os
import secrets
import socket
import threading
import urllib.request

from aiohttp import web

from megarl.agents import completions
from megarl.agents.conversation import LimitReached
from megarl.agents.episode import Episode, EpisodeEnded
from megarl.config.agents import Agents
from megarl.errors import InputError

_BACKLOG = 4096  # a step's episodes all connect at once
_SHUTDOWN_S = 1.0
_LIMIT_CODES = {"tokens": "context_length_exceeded", "turns": "max_turns_exceeded"}
_SERVED = "megarl serves /v1/chat/completions and /v1/models. Set the client to chat completions."


class Endpoint:
    """Listens from the moment that it is made, in any thread, and serves on `loop`."""

    def __init__(self, settings: Agents, loop: asyncio.AbstractEventLoop) -> None:
        host = settings.endpoint_host
        listener = listen(host)
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        _bypass_proxies(host)
        authority = f"[{host}]" if ":" in host else host
        self.base_url = f"http://{authority}:{listener.getsockname()[1]}/v1"
        self._max_mib = settings.max_request_mib
        self._episodes: dict[str, Episode] = {}
        self._keys: dict[Episode, str] = {}
        self._keys_lock = threading.Lock()
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(listener), loop)

    def key_of(self, episode: Episode) -> str:
        with self._keys_lock:
            if episode.ended:
                raise EpisodeEnded("The episode has ended.")
            if episode not in self._keys:
                key = f"sk-{secrets.token_urlsafe(32)}"
                self._keys[episode] = key
                self._episodes[key] = episode
            return self._keys[episode]

    def release(self, episode: Episode) -> None:
        """Ends an episode's key."""
        with self._keys_lock:
            if episode in self._keys:
                del self._episodes[self._keys.pop(episode)]

    async def close(self) -> None:
        runner = await asyncio.wrap_future(self._serving)
        await runner.cleanup()

    async def _serve(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(client_max_size=self._max_mib << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A client that leaves cancels its turn, which then is never trained on.
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_S
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        return runner

    async def _handle(self, request: web.Request) -> web.Response:
        _, _, key = request.headers.get("Authorization", "").partition(" ")
        episode = self._episodes.get(key)
        if episode is None:
            return _unknown_key()
        counts = episode.outcome.counts
        try:
            response = await self._respond(request, episode)
        except (asyncio.CancelledError, ConnectionError):
            counts["dropped_requests"] += 1
            raise
        if not (response.status == web.HTTPOk.status_code or episode.ended):
            counts["refused_requests"] += 1
        return response

    async def _respond(self, request: web.Request, episode: Episode) -> web.Response:
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": completions.MODEL, "object": "model", "created": 0, "owned_by": "megarl"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return _error(404, "not_found", _SERVED)
        try:
            return await _complete(completions.Request.read(await request.read()), episode)
        except web.HTTPRequestEntityTooLarge:
            message = f"The request is over {self._max_mib} MiB. Raise rollout.max_request_mib."
            return _error(413, "request_too_large", message)
        except InputError as error:
            return _error(400, "invalid_request", str(error))
        except LimitReached as reached:
            return _error(400, _LIMIT_CODES[reached.limit], str(reached))
        except EpisodeEnded:
            return _unknown_key()


def listen(host: str) -> socket.socket:
    """A socket that listens on a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, 0), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(
            f"rollout.endpoint_host: can't listen on {host} ({error}). Name an address of this "
            "machine."
        ) from None


def _bypass_proxies(host: str) -> None:
    """Clients follow HTTP_PROXY even to loopback, where a proxy would never find the endpoint."""
    proxies = urllib.request.getproxies()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass(host):
        hosts = ",".join(filter(None, [proxies.get("no"), host]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


async def _complete(request: completions.Request, episode: Episode) -> web.Response:
    ask = request.ask()
    if request.is_overridden:
        episode.outcome.counts["overridden_settings"] += 1
    replies = [await episode.turn(ask) for _ in range(request.n or 1)]
    if request.stream:
        text = "".join(completions.events(request, replies))
        return web.Response(text=text, content_type="text/event-stream")
    return web.json_response(completions.completion(request, replies))


def _unknown_key() -> web.Response:
    return _error(401, "invalid_api_key", "No episode has this key, or it has ended.")


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
