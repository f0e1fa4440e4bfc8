"""Encode with the fast engine for as long as it agrees with the reference."""

import random
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec
import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast_engine import FastEngine
from tokenmill.tokenizer.kinds.kind import FastSpec, Kind
from tokenmill.tokenizer.probes import probe_texts
from tokenmill.tokenizer.report import FAST_ENGINE, EngineReport

EngineChoice = Literal["auto", "reference"]

CHECKED_SHARE = 0.002
_LONGEST_SAMPLE = 8192
_EDGE = 16


class _Disagreement(Exception):
    pass


class CheckedEngine:
    """Samples what the fast engine gives. After one fault, the reference does everything."""

    def __init__(self, kind: Kind, choice: EngineChoice) -> None:
        self._kind = kind
        self._use_fast = choice == "auto"
        self._fast: dict[bool, FastEngine] = {}
        self._fault: str | None = None
        self._report = EngineReport(kind.reference_name)
        self._random = random.Random(0)

    def take_report(self) -> EngineReport:
        """Return what has happened since the last report."""
        report = msgspec.structs.replace(self._report, fault=self._fault)
        self._report = EngineReport(self._kind.reference_name)
        self._random.seed(0)
        return report

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        size = sum([len(text) if text.isascii() else len(text.encode()) for text in texts])
        self._report.text_bytes += size
        try:
            if fast := self._fast_engine(parse_special):
                encoded = fast.encode(texts, parse_special)
                self._check_sample(texts, encoded, parse_special)
                self._report.name = FAST_ENGINE
                return encoded
        except (KeyboardInterrupt, SystemExit, MemoryError, TokenmillError):
            raise
        except BaseException as error:  # a Rust panic is no Exception
            self._use_fast = False
            failed = "" if isinstance(error, _Disagreement) else "failed: "
            self._fault = f"{FAST_ENGINE} {failed}{error}"
        self._report.checked_bytes += size
        return self._kind.encode(texts, parse_special)

    def _fast_engine(self, parse_special: bool) -> FastEngine | None:
        if self._use_fast and parse_special not in self._fast:
            other = self._fast.get(not parse_special)
            if other and self._kind.fast_spec_serves_both_modes:
                self._fast[parse_special] = self._probed(other, parse_special)
            else:
                self._load(parse_special)
        return self._fast[parse_special] if self._use_fast else None

    def _load(self, parse_special: bool) -> None:
        """Take the first specification that passes. If none does, the last error says why."""
        failure = None
        for spec in self._kind.fast_specs(parse_special):
            try:
                self._fast[parse_special] = self._probed(self._build(spec), parse_special)
                return
            except (_Disagreement, ValueError) as error:
                failure = error
        self._use_fast = False
        if failure:
            raise failure

    def _build(self, spec: FastSpec) -> FastEngine:
        """The fast engine frees the interpreter while it builds; the reference loads meanwhile."""

        def load_reference() -> None:
            with suppress(TokenmillError):  # raised again when the probes need it
                self._kind.vocab_size  # noqa: B018

        meanwhile = threading.Timer(0.01, load_reference)
        meanwhile.start()
        try:
            return FastEngine(spec, self._kind)
        finally:
            meanwhile.join()

    def _probed(self, fast: FastEngine, parse_special: bool) -> FastEngine:
        probes = probe_texts(self._kind)
        fast.avoid_misreadings(parse_special)
        actual = fast.encode(probes, parse_special)
        expected = self._kind.encode(probes, parse_special)
        if not actual.equals(expected):
            raise _Disagreement("gave other ids than the reference on the probe texts")
        return fast

    def _check_sample(self, texts: Sequence[str], encoded: Encoded, parse_special: bool) -> None:
        report = self._report
        while report.checked_bytes < CHECKED_SHARE * report.text_bytes and len(encoded.ids):
            # Drawn by token, so that long texts get their share of the checking.
            token = self._random.randrange(len(encoded.ids))
            index = int(encoded.offsets.searchsorted(token, "right")) - 1
            text, actual = texts[index], encoded.of(index)
            if len(text) > _LONGEST_SAMPLE:
                start = self._random.randrange(len(text) - _LONGEST_SAMPLE + 1)
                window = text[start : start + _LONGEST_SAMPLE]
                # Tokens at a window's edges are cut, so only the rest must be among the text's.
                inner = self._kind.encode([window], parse_special).ids[_EDGE:-_EDGE]
                if len(inner) and inner.tobytes() in actual.tobytes():
                    report.checked_bytes += len(window.encode())
                    continue
            if not np.array_equal(actual, self._kind.encode([text], parse_special).ids):
                raise _Disagreement(f"gave other ids than the reference on {text[:40]!r}")
            report.checked_bytes += max(len(text.encode()), 1)
