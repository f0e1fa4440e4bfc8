"""Encode with a fast engine for as long as it agrees with the reference.

1. On first use, the tokenizer's forms for the fast engines are tried, fastest first. The first that
   gives the reference's ids on the probe texts is used, and is cached on disk.
2. Each non-ASCII character is compared when it is first seen, and the verdict is cached on disk.
   See `probed_engine`.
3. A random sample of all text is encoded by the reference too.
4. A mismatch or a crash is a fault. From then on the reference encodes everything, and the report
   tells the caller to encode the earlier text again.
"""

import gc
import math
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError
from tokenmill.core.memory import return_freed_memory
from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.engine import FastEngine
from tokenmill.tokenizer.fast.fast_spec import FastSpec, Workload
from tokenmill.tokenizer.fast.native import SwitchToFastokens
from tokenmill.tokenizer.fast.probed_engine import EngineMismatch, ProbedEngine
from tokenmill.tokenizer.fast.report import EngineReport
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.text_batch import TextBatch

EngineChoice = Literal["auto", "reference"]

# The share of all bytes of text that the reference encodes too.
CHECKED_SHARE = 0.002
# A longer text is checked on a window of up to this many characters.
_WINDOW_CHARACTERS = 8192
# The window is shorter if less is still to be checked, but never shorter than this.
_SHORTEST_WINDOW_CHARACTERS = 2048
# A window's edges cut through words, so this many tokens at each end are not compared.
_WINDOW_EDGE_TOKENS = 16
# Long enough for fastokens to start building before the reference takes the GIL to load.
_REFERENCE_LOAD_DELAY_SECONDS = 0.01


class CheckedEngine:
    """Encodes with the fastest engine that agrees with the reference, and counts what it did."""

    def __init__(self, kind: Kind, workload: Workload, cache: ConversionCache) -> None:
        """Set up without loading any engine, which happens on the first `encode`.

        Args:
            kind: The tokenizer, opened with its own library, which defines the correct ids.
            workload: Decides which fast engines are tried: none for `tiny`, fastokens for
                `undivided`, and gigatoken before fastokens for `divided`.
            cache: Where the tokenizer's form for a fast engine, and the verdicts on characters, are
                kept for other processes.
        """
        self._kind = kind
        self._workload = workload
        self._cache = cache
        self._use_fast = workload != "tiny"
        # The fast engine for each value of `parse_special`.
        self._engines: dict[bool, ProbedEngine] = {}
        # The fast engine that was last loaded or used, which is the one that a fault is blamed on.
        self._engine_name = ""
        self._fault: str | None = None
        self._report = EngineReport(kind.reference_name)
        self._random = random.Random(0)

    def take_report(self) -> EngineReport:
        """Return which engine encoded how many bytes since the last report, and reset the counts.

        A fault of the fast engine stays in every later report. The random choice of texts to check
        starts over, so a shard's sample does not depend on earlier shards.

        Since this is called between shards, it also shares the verdicts on new characters with
        other processes, through the disk cache.
        """
        self._exchange_verdicts()
        report = msgspec.structs.replace(self._report, fault=self._fault)
        self._report = EngineReport(self._kind.reference_name)
        self._random.seed(0)
        return report

    def _exchange_verdicts(self) -> None:
        """Have each loaded engine cache its verdicts on characters, and adopt the cached ones."""
        for probed in self._engines.values():
            probed.exchange_verdicts()

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        """Return the ids of `texts`. Special tokens get their own ids only with `parse_special`.

        The first call loads a fast engine, and a sample of its output is compared with the
        tokenizer's own library. A mismatch or a crash of that engine is not raised. It is recorded
        for `take_report`, and the library encodes this batch and all later ones. A `MemoryError`,
        and a `TokenmillError` from the library, are still raised.
        """
        texts = TextBatch.of(texts)
        self._report.text_bytes += texts.size
        try:
            probed = self._fast_engine(parse_special)
            if probed:
                self._engine_name = probed.engine.spec.engine
                encoded = probed.encode(texts)
                self._check_sample(texts, encoded, parse_special)
                self._report.name = self._engine_name
                return encoded
        except SwitchToFastokens:
            # The batch is counted again when it is retried.
            self._report.text_bytes -= texts.size
            self._workload = "undivided"
            self._exchange_verdicts()
            # Drop every reference to gigatoken, so that its memory can be freed.
            self._engines = {}
            probed = None
        except (KeyboardInterrupt, SystemExit, MemoryError, TokenmillError):
            raise
        except BaseException as error:  # A Rust panic is not an Exception.
            self._record_fault(error)

        if self._use_fast:
            return self._encode_after_switch(texts, parse_special)
        self._report.checked_bytes += texts.size
        return self._kind.encode(texts, parse_special)

    def _encode_after_switch(self, texts: TextBatch, parse_special: bool) -> Encoded:
        """Free the memory of the dropped gigatoken engine, and encode `texts` with fastokens.

        The caller must already have dropped that engine and changed the workload. fastokens is
        loaded here.
        """
        gc.collect()
        return_freed_memory()
        encoded = self.encode(texts, parse_special)
        return_freed_memory()
        return encoded

    def _record_fault(self, error: BaseException) -> None:
        """Turn fast engines off for good, and keep a description of `error` for every report."""
        self._use_fast = False
        engine_name = self._engine_name or "The fast engine"
        if isinstance(error, EngineMismatch):
            self._fault = f"{engine_name} {error}"
        else:
            self._fault = f"{engine_name} failed: {error}"

    def _fast_engine(self, parse_special: bool) -> ProbedEngine | None:
        """Return the fast engine for this value of `parse_special`, or None if none may be used.

        The first call loads the engine and tests it against the tokenizer's own library, and later
        calls reuse it. If fastokens fails that test or cannot load, its error is raised.
        """
        if self._use_fast and parse_special not in self._engines:
            other_mode = self._engines.get(not parse_special)
            if (
                other_mode
                and other_mode.engine.spec.engine == "fastokens"
                and self._kind.fast_spec_serves_both_modes
            ):
                shared = other_mode.engine
                self._engines[parse_special] = self._probe(shared, parse_special)
            else:
                self._load(parse_special)
        return self._engines[parse_special] if self._use_fast else None

    def _load(self, parse_special: bool) -> None:
        """Find a fast engine that gives the right ids, and store it in `self._engines`.

        The tokenizer's conversions for the engines are tested against its own library, the cached
        one first. The first that passes is stored under `parse_special`. It is also cached on disk,
        unless an earlier one failed with an `OSError`.

        If none passes, fast engines are turned off. If fastokens was among those that failed, its
        last error is then raised, so that it is reported as a fault.
        """
        entry = self._cache.entry("engines", parse_special, self._workload)
        cached = entry.read(FastSpec) if entry else None

        def candidates() -> Iterator[FastSpec]:
            if cached:
                yield cached
            yield from self._kind.fast_specs(parse_special, self._workload)

        fastokens_error = None
        machine_failed = False
        for spec in candidates():
            self._engine_name = spec.engine
            try:
                # No variable holds the engine, so one that fails is freed before the next loads.
                probed = self._probe(self._build_engine(spec), parse_special)
            except TokenmillError:
                raise
            except (EngineMismatch, ValueError, RuntimeError, OSError) as error:
                # gigatoken knows few split patterns, so its failure is no fault.
                if spec.engine == "fastokens":
                    fastokens_error = error
                # After a full disk, say, the next run must try the faster form again.
                if isinstance(error, OSError):
                    machine_failed = True
                continue
            self._engines[parse_special] = probed
            if entry and spec is not cached and not machine_failed:
                entry.write(spec)
            return

        self._use_fast = False
        if fastokens_error:
            raise fastokens_error

    def _probe(self, engine: FastEngine, parse_special: bool) -> ProbedEngine:
        """Return `engine` as a `ProbedEngine`, or raise `EngineMismatch` if it fails the probes."""
        return ProbedEngine(engine, self._kind, parse_special, self._cache)

    def _build_engine(self, spec: FastSpec) -> FastEngine:
        """Load and return the fast engine that `spec` names, without testing its ids.

        The tokenizer's own library is loaded too. fastokens releases the GIL while it builds, so
        that is done in a thread meanwhile. gigatoken does not, and nor does `tokenizers`.
        """

        def load_reference() -> None:
            # Any error is raised again when the probes need the reference.
            with suppress(TokenmillError):
                self._kind.token_to_id("")

        if spec.engine != "fastokens":
            # In this order, the engine reuses the memory that parsing the reference has freed.
            load_reference()
            return FastEngine(spec, self._kind)

        loader = threading.Timer(_REFERENCE_LOAD_DELAY_SECONDS, load_reference)
        loader.start()
        try:
            return FastEngine(spec, self._kind)
        finally:
            loader.join()

    def _check_sample(self, texts: TextBatch, encoded: Encoded, parse_special: bool) -> None:
        """Check a random sample of `encoded`, the fast engine's ids for `texts`.

        Texts are encoded again by the tokenizer's own library, until the report's `checked_bytes`,
        which this increases, reach `CHECKED_SHARE` of its `text_bytes`. That may take none of this
        batch. A long text is checked on an excerpt.

        Raises:
            EngineMismatch: A sampled text has other ids than the library gives.
        """
        report = self._report
        sampled = []
        while report.checked_bytes < CHECKED_SHARE * report.text_bytes and len(encoded.ids):
            # Texts are drawn by token, so that long ones get their share of the checking.
            position = self._random.randrange(len(encoded.ids))
            index = int(encoded.offsets.searchsorted(position, "right")) - 1
            text = texts[index]
            if len(text) > _WINDOW_CHARACTERS:
                unchecked = math.ceil(CHECKED_SHARE * report.text_bytes) - report.checked_bytes
                length = min(max(unchecked, _SHORTEST_WINDOW_CHARACTERS), _WINDOW_CHARACTERS)
                start = self._random.randrange(len(text) - length + 1)
                window = text[start : start + length]
                if self._confirms_window(window, encoded.of(index), parse_special):
                    report.checked_bytes += len(window.encode())
                    continue
                # The window's edges may be the cause, so the whole text decides.
            sampled.append(index)
            report.checked_bytes += max(len(texts.utf8[index]), 1)

        if not sampled:
            return
        expected = self._kind.encode([texts[index] for index in sampled], parse_special)
        for number, index in enumerate(sampled):
            if encoded.of(index).tobytes() != expected.of(number).tobytes():
                raise EngineMismatch.on(texts[index])

    def _confirms_window(self, window: str, ids: NDArray[np.uint32], parse_special: bool) -> bool:
        """Return True if the correct ids of the excerpt `window` occur within `ids`.

        The excerpt is encoded by the tokenizer's own library, and 16 tokens at each end are
        ignored. An excerpt with no more than those gives False, which only means unconfirmed.
        """
        window_ids = self._kind.encode([window], parse_special).ids
        inner_ids = window_ids[_WINDOW_EDGE_TOKENS:-_WINDOW_EDGE_TOKENS]
        return len(inner_ids) > 0 and inner_ids.tobytes() in ids.tobytes()
