"""The HTTP routes of a stock `vllm serve`, and what makes an answer of theirs believable."""

import asyncio
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from selftaught.errors import InterruptionError, UserError
from selftaught.reasoning.policy.generation import Completion, Request, has_stopped
from selftaught.reasoning.policy.model import Policy

if TYPE_CHECKING:
    from aiohttp import ClientSession

KEY_VARIABLE = "VLLM_API_KEY"
_PROMPT_SECONDS = 30.0
"""For a route that does no work."""
_MOST_STOPS = 4
# The server fills in whatever is left out from the model's generation config.
_NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_VERBATIM = {"skip_special_tokens": False, "spaces_between_special_tokens": False, "return_token_ids": True}


class Fault(InterruptionError):
    """What is wrong with the server, in words that follow its name. A `lasting` one is not worth another try."""

    def __init__(self, reason: str, lasting: bool = False, status: int = 0) -> None:
        super().__init__(reason, lasting, status)
        self.reason, self.lasting, self.status = reason, lasting, status


class Card(NamedTuple):
    """A model or an adapter that the server offers."""

    name: str
    path: str
    is_adapter: bool
    context: int | None


@dataclass
class Server:
    url: str
    timeout: float
    concurrency: int

    def _session(self) -> "ClientSession":
        import aiohttp

        key = os.environ.get(KEY_VARIABLE, "").strip()
        return aiohttp.ClientSession(
            # A connection that is kept alive may be closed by the server just as it is used again.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    async def _ask(self, session: "ClientSession", route: str, body: Any, seconds: float | None) -> Any:
        import aiohttp

        method, limit = "GET" if body is None else "POST", aiohttp.ClientTimeout(seconds)
        try:
            async with session.request(
                method, self.url + route, json=body, timeout=limit, allow_redirects=False
            ) as got:
                status, text = got.status, (await got.read()).decode(errors="replace")
        except TimeoutError:
            raise self._silence(route, seconds) from None
        except aiohttp.ClientError as error:
            raise Fault(f"cannot be reached: {_brief(str(error))}. Start it, or correct generator.url.") from None
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            answer = text
        if status in (401, 403):
            raise Fault(f"refuses our API key. Set {KEY_VARIABLE} to the server's.", True, status)
        if status >= 300:
            problem = answer.get("error") if isinstance(answer, dict) else None
            said = _brief(str(problem.get("message")) if isinstance(problem, dict) else text)
            raise Fault(f"answered {route} with status {status}: {said}.", status in (400, 413, 422), status)
        return answer

    def _silence(self, route: str, seconds: float | None) -> Fault:
        remedy = "Restart it, or raise generator.timeout." if seconds == self.timeout else "Restart it."
        return Fault(f"did not answer {route} within {seconds:g} seconds. {remedy}")

    @property
    def _prompt_seconds(self) -> float:
        return min(self.timeout, _PROMPT_SECONDS)

    def call(self, route: str, body: Any = None, slow: bool = False) -> Any:
        """GET, or POST if there is a body."""

        async def once() -> Any:
            async with self._session() as session:
                return await self._ask(session, route, body, self.timeout if slow else self._prompt_seconds)

        return asyncio.run(once())

    def cards(self) -> list[Card]:
        """The model, and then its other names and its adapters."""
        try:
            cards = [
                Card(each["id"], each.get("root") or each["id"], bool(each.get("parent")), each.get("max_model_len"))
                for each in self.call("/v1/models")["data"]
            ]
            if cards[0].name + cards[0].path and isinstance(cards[0].context, int | None):
                return cards
        except (LookupError, TypeError, AttributeError):
            pass
        raise Fault("answered /v1/models with no list of models. Check that generator.url names vLLM.")

    def label(self) -> str | None:
        """What the weights were last called, which a restart forgets. None where the server has no such route."""
        try:
            answer = self.call("/weight_info")
        except Fault as fault:
            if fault.status in (404, 405):
                return None
            raise
        if not (isinstance(answer, dict) and "weight_version" in answer):
            raise Fault("answered /weight_info with nonsense.")
        return str(answer["weight_version"])

    def set_label(self, label: str) -> None:
        self.call("/update_weight_version", {"new_version": label})

    def sample(
        self,
        policy: Policy,
        model: str,
        requests: Mapping[int, Request],
        keep: Callable[[int, list[Completion]], None],
        ends: bool = True,
    ) -> None:
        """Hand each answer to `keep` as it comes, and then raise any fault. Without `ends`, end tokens end nothing."""

        async def answer(session: "ClientSession", slots: asyncio.Semaphore, number: int) -> None:
            async with slots:
                said = await self._ask(session, "/v1/completions", _body(policy, model, requests[number], ends), None)
            keep(number, _completions(policy, model, requests[number], said, ends))

        async def everything() -> None:
            async with self._session() as session:
                slots = asyncio.Semaphore(self.concurrency)
                tasks = [asyncio.create_task(answer(session, slots, number)) for number in requests]
                try:
                    await self._watch(session, set(tasks))
                finally:
                    for task in tasks:
                        task.cancel()
                    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            if errors := [each for each in outcomes if isinstance(each, Exception)]:
                raise max(errors, key=lambda each: getattr(each, "lasting", True))

        asyncio.run(everything())

    async def _watch(self, session: "ClientSession", pending: set[asyncio.Task[None]]) -> None:
        """A request may queue, so the limit is on the time in which none ends. A frozen server shows sooner."""
        waited = 0.0
        while pending:
            done, pending = await asyncio.wait(pending, timeout=self._prompt_seconds)
            waited = 0.0 if done else waited + self._prompt_seconds
            if waited >= self.timeout:
                raise self._silence("/v1/completions", self.timeout)
            if not done:
                await self._ask(session, "/v1/models", None, self._prompt_seconds)


def address(url: str) -> str:
    """Without the `/v1` that clients of OpenAI's interface are given."""
    if "@" in url:
        raise UserError(f"generator.url would store its password with the run. Put the key in {KEY_VARIABLE}.")
    with suppress(ValueError):  # for a port that is no number
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not {"?", "#"} & set(url):
            return url.rstrip("/").removesuffix("/v1")
    raise UserError(f"generator.url is {url!r}; give the server's address, such as http://127.0.0.1:8000.")


def _brief(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text[:300]).strip().rstrip(".")


def _body(policy: Policy, model: str, request: Request, ends: bool) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": [list(request.prompt)],
        "n": request.samples if request.temperature else 1,
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        # Its samples take consecutive seeds, which those of a request with the next seed would share.
        "seed": int(np.random.default_rng(request.seed).integers(2**62)),
        "stop": list(request.stop[:_MOST_STOPS]),
        "stop_token_ids": sorted(policy.end_tokens) if ends else [],
        "ignore_eos": True,
        "logprobs": 0,
        **_NEUTRAL,
        **_VERBATIM,
    }


def _completions(policy: Policy, model: str, request: Request, said: Any, ends: bool) -> list[Completion]:
    wanted = request.samples if request.temperature else 1
    try:
        if said.get("model", model) != model:
            raise ValueError(f"it sampled from {_brief(str(said['model']))}")
        if len(said["choices"]) != wanted:
            raise ValueError(f"{len(said['choices'])} answers in place of {wanted}")
        return [_completion(policy, request, each, ends) for each in said["choices"]] * (request.samples // wanted)
    except ValueError as error:
        what = str(error)
    except (LookupError, TypeError, AttributeError):
        what = "no choices with token ids and log-probabilities"
    raise Fault(f"answered /v1/completions with nonsense: {what}. Look at its log, and restart it.")


def _completion(policy: Policy, request: Request, choice: Any, ends: bool) -> Completion:
    tokens, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    vocabulary = policy.model.config.get_text_config().vocab_size
    if choice.get("prompt_token_ids") not in (None, list(request.prompt)):
        raise ValueError("an answer to another prompt")
    if not 0 < len(tokens) == len(log_probs) <= request.max_new_tokens:
        raise ValueError(f"{len(tokens)} tokens with {len(log_probs)} log-probabilities")
    if not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
        raise ValueError("tokens that our model does not have")
    if not all(type(value) in (int, float) and -9999 < value < 1e-3 for value in log_probs):  # it writes -inf as -9999
        raise ValueError("log-probabilities that no sampled token can have")
    if ends and (length := _length(policy, tokens, request.stop)):
        return Completion(tokens[:length], log_probs[:length], False)
    # It decodes with the prompt in view, and may so find a stop string that we do not.
    stopped = tokens[-1] in policy.end_tokens or choice.get("stop_reason") in request.stop
    if not stopped and len(tokens) < request.max_new_tokens:
        raise ValueError(f"an answer that broke off after {len(tokens)} of {request.max_new_tokens} tokens")
    return Completion(tokens, log_probs, not stopped)


def _length(policy: Policy, tokens: list[int], stop: tuple[str, ...]) -> int | None:
    """Where `Batched` would have ended the answer. The server takes only a few stop strings."""
    earlier = policy.decode(tokens[:-1]) if stop else ""
    overran = any(string in earlier for string in stop) or not policy.end_tokens.isdisjoint(tokens[:-1])
    lengths = range(1 if overran else len(tokens), len(tokens) + 1)
    return next((length for length in lengths if has_stopped(policy, tokens[:length], stop)), None)
