"""Have an OpenAI-compatible server, such as vLLM or llama-server, continue prompts.

The API key and any login or query in the URL are sent to that server, and go nowhere else. A server
may echo them, so they are removed from all that it says.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, parse_qsl, quote, quote_plus, unquote, urlsplit

import msgspec

from tokenmill.core.errors import RefusedRequest, TokenmillError, TransientError
from tokenmill.model.generation import Generated, Sampling
from tokenmill.sources.remote.retry import is_temporary_status, require_encoded_password, retrying
from tokenmill.sources.remote.web import basic_credentials

if TYPE_CHECKING:
    from urllib.error import HTTPError

API_KEY_VARIABLE = "OPENAI_API_KEY"

# Nothing arrives until an answer is complete, and a request may first wait in the server's queue.
_TIMEOUT_SECONDS = 1800
_LONGEST_MESSAGE = 300
# A shorter key is a placeholder such as `EMPTY`, which an answer's C may well have as a name.
_SHORTEST_SECRET_IN_AN_ANSWER = 12
# A shorter value in the URL's query is a setting, such as a version number.
_SHORTEST_TOKEN = 6
# How vLLM, llama-server and others refuse a request that does not fit the model's context.
_CONTEXT_EXCEEDED = re.compile(r"context[ _](?:length|size|window)|maximum model length", re.I)
_EXAMPLE_URL = "http://localhost:8000/v1"


class _Choice(msgspec.Struct):
    text: str
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int = 0


class _Completion(msgspec.Struct):
    """The fields that are read from a server's response."""

    choices: list[_Choice]
    usage: _Usage | None = None


class Endpoint:
    """A client for one served model, with the methods of `Generator`. Threads may share it.

    Attributes:
        url: Where requests go, without a login or a query. It may be stored and printed.
    """

    def __init__(self, url: str, model: str) -> None:
        """Prepare to ask the server at `url` for the model that it calls `model`. Nothing is sent.

        `url` is the server's address, its API's base such as `http://localhost:8000/v1`, or that
        followed by `/completions`. A login in it is used in place of `OPENAI_API_KEY`.

        Raises:
            TokenmillError: The URL or the key is malformed.
        """
        parts = _parse_url(url)
        host = parts.netloc.rpartition("@")[2]
        self.url = f"{parts.scheme}://{host}{_completions_path(parts.path)}"
        self._url_with_query = f"{self.url}?{parts.query}" if parts.query else self.url
        self._model = model
        self._answers_received = 0
        self._is_closed = False

        key = _read_api_key()
        self._authorization = f"Bearer {key}" if key else None
        secrets = [key]
        secrets += [value for _, value in parse_qsl(parts.query) if len(value) >= _SHORTEST_TOKEN]
        if parts.username or parts.password:
            encoded_login = basic_credentials(parts)
            self._authorization = f"Basic {encoded_login}"
            secrets += [encoded_login, unquote(parts.password or parts.username or "")]
        self._secrets = _spellings_of(secrets)

    def batches(
        self, prompts: Sequence[str], *, max_new_tokens: int, size: int
    ) -> Iterator[list[int]]:
        """Yield the index of each prompt on its own, since a server makes its own batches."""
        return ([index] for index in range(len(prompts)))

    def complete(
        self,
        prompts: Sequence[str],
        *,
        max_new_tokens: int,
        sampling: Sequence[Sampling] | None = None,
    ) -> list[Generated]:
        """Request a continuation of each prompt in turn: greedy, or with that prompt's `sampling`.

        If the prompt and `max_new_tokens` exceed the server's context, it asks again with no limit.
        If the prompt alone does, that answer is empty, with the ending `prompt too long`.

        Raises:
            TransientError: The server refuses a request, or keeps failing.
        """
        answers = []
        for index, prompt in enumerate(prompts):
            request = {"model": self._model, "prompt": prompt, "temperature": 0}
            if sampling:
                request |= {
                    "temperature": sampling[index].temperature,
                    "seed": sampling[index].seed,
                }
            answer = self._request({**request, "max_tokens": max_new_tokens})
            if answer.ending == "prompt too long":
                # vLLM refuses a limit that exceeds the room left. With none, it uses that room.
                answer = self._request({**request, "max_tokens": None})
            answers.append(answer)
        return answers

    def close(self) -> None:
        """Make the requests that other threads still have in progress fail, instead of retrying."""
        self._is_closed = True

    def _request(self, request: dict[str, Any]) -> Generated:
        """Send a request, with retries, and return its answer or raise a TransientError.

        `request` is the JSON body for `/completions`. Retries go on for as long as the server
        answers other threads' requests. No secret is left in an error's message.
        """
        while True:
            received_before = self._answers_received
            try:
                answer = retrying(self.url, lambda: self._post(request), verb="get an answer from")
            except TransientError as error:
                # A server that answers other requests is only busy, so this one keeps trying.
                is_busy = self._answers_received > received_before
                if is_busy and not isinstance(error, RefusedRequest):
                    continue
                raise type(error)(self._redact(str(error))) from None
            self._require_open()
            self._answers_received += 1
            return answer

    def _post(self, fields: dict[str, Any]) -> Generated:
        """Send a request once. A failure that is worth a retry raises urllib's own error.

        `fields` is the JSON body. A request that exceeds the model's context gives an empty answer
        with the ending `prompt too long`. Any other lasting failure, and a closed client, raise
        `RefusedRequest`.
        """
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        self._require_open()
        headers = {"Content-Type": "application/json", "User-Agent": "tokenmill"}
        request = Request(self._url_with_query, json.dumps(fields).encode(), headers)
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return self._parse_completion(response.read())
        except HTTPError as error:
            with error:
                message = error.read().decode(errors="replace")
            if error.code != HTTPStatus.TOO_MANY_REQUESTS and _CONTEXT_EXCEEDED.search(message):
                return Generated("", 0, "prompt too long")
            if is_temporary_status(error.code):
                raise
            raise self._explain_refusal(error, message) from None

    def _parse_completion(self, body: bytes) -> Generated:
        """Return the answer in a successful response, or raise a RefusedRequest if it has none.

        `body` is the response's JSON. If the server gave up in the middle of the answer, it raises
        `ConnectionAbortedError`, so that the request is tried again.
        """
        # An answer that was cut off may end in the middle of a character.
        text = body.decode(errors="replace")
        try:
            completion = msgspec.json.decode(text, type=_Completion)
            choice = completion.choices[0]
        except (msgspec.DecodeError, IndexError):
            raise RefusedRequest(
                f"{self.url} did not answer with a completion ({self._quote(text)}). "
                f"Give --endpoint the base of an OpenAI-compatible API, such as {_EXAMPLE_URL}."
            ) from None
        if choice.finish_reason in ("abort", "error"):
            raise ConnectionAbortedError("the server gave up in the middle of an answer")
        return Generated(
            text=self._redact(choice.text, shortest=_SHORTEST_SECRET_IN_AN_ANSWER),
            tokens=completion.usage.completion_tokens if completion.usage else 0,
            ending="cut off" if choice.finish_reason == "length" else "finished",
        )

    def _explain_refusal(self, error: "HTTPError", message: str) -> RefusedRequest:
        """Return the error to raise for a lasting HTTP error, whose body is `message`."""
        if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            # The body is not shown, since it often quotes a part of the key.
            return RefusedRequest(
                f"{self.url} denied access (HTTP {error.code}). "
                f"Set {API_KEY_VARIABLE} to a key that the server accepts."
            )
        return RefusedRequest(
            f"{self.url} refused the request (HTTP {error.code}: {self._quote(message)}). Check "
            f"--endpoint, and that the server has a model with the name {self._model}."
        )

    def _quote(self, message: str) -> str:
        """Return the start of a server's message on one line, without any secret."""
        return " ".join(self._redact(message).split())[:_LONGEST_MESSAGE]

    def _redact(self, text: str, shortest: int = 1) -> str:
        """Return `text` with `***` for each secret that has at least `shortest` characters."""
        for secret in self._secrets:
            if len(secret) >= shortest:
                text = text.replace(secret, "***")
        return text

    def _require_open(self) -> None:
        if self._is_closed:
            raise RefusedRequest("The run has ended.")


def _parse_url(url: str) -> SplitResult:
    """Split an HTTP or HTTPS URL, or raise a TokenmillError that does not show it."""
    require_encoded_password(url)
    malformed = TokenmillError(f"--endpoint must be a URL such as {_EXAMPLE_URL}.")
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise malformed from None
    if parts.scheme not in ("http", "https") or not has_address or " " in url:
        raise malformed
    return parts


def _completions_path(path: str) -> str:
    """Return the path for completions, given the path of the URL that the user typed.

    An empty path means `/v1`, and `/completions` is added unless it is there. A path that ends in
    `/chat/completions` raises a TokenmillError.
    """
    path = path.rstrip("/") or "/v1"
    if path.endswith("/chat/completions"):
        raise TokenmillError(
            "A decompiler's prompt is not a chat. Give --endpoint without /chat/completions."
        )
    return path.removesuffix("/completions") + "/completions"


def _read_api_key() -> str:
    """Return the value of `OPENAI_API_KEY` without surrounding whitespace, or "" if it is unset.

    A key that is not printable ASCII raises a TokenmillError, since no HTTP header can hold it.
    """
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise TokenmillError(
            f"{API_KEY_VARIABLE} has a line break or a character beyond ASCII. Set it again."
        )
    return key


def _spellings_of(secrets: list[str]) -> list[str]:
    """Return each secret as it is, and as JSON or a URL would have it, with the longest first.

    Empty secrets and repeated spellings are left out.
    """
    spellings = set()
    for secret in filter(None, secrets):
        in_json = json.dumps(secret)[1:-1]
        spellings |= {secret, in_json, in_json.replace("/", "\\/")}
        spellings |= {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    return sorted(spellings, key=len, reverse=True)
