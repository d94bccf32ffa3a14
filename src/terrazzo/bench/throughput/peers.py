"""llama.cpp and ik_llama.cpp, driven through `llama-bench` and the programs that are built beside it."""

import json
import re
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.bench.throughput.cases import Case
from terrazzo.bench.timing import settle
from terrazzo.diagnostics import printable

BATCHED_BENCH, PERPLEXITY = "llama-batched-bench", "llama-perplexity"
LONGEST_RUN = 3600
_QUOTED_LINES, _QUOTED_CHARACTERS = 3, 400
# ik_llama.cpp logs to stdout too, so the one record is picked out of it.
_RECORD = re.compile(r"^ *\{$[^{]*?^ *\}", re.MULTILINE)
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"


class PeerFailure(ValueError):
    """A peer's program failed, or did not report what it was asked for."""


class Setup(NamedTuple):
    """The settings that decide a peer's speed. None stands for one that it lacks."""

    flash_attention: bool
    repack: bool | None = None
    unified_cache: bool | None = None

    def __str__(self) -> str:
        named = zip(("-fa", "-rtr", "-kvu"), self, strict=True)
        return " ".join(f"{flag} {value:d}" for flag, value in named if value is not None)


@dataclass
class Peer:
    """One build, with the GGUF file and the threads that it is timed on. `find_peers` makes them."""

    name: str
    program: Path
    gguf: Path
    threads: int
    is_ik: bool
    commit: str = ""
    model_type: str = ""
    weights: int = 0
    nbytes: int = 0

    @property
    def batches_are_uniform(self) -> bool:
        """Whether its `llama-batched-bench` gives token 0 to every sequence, and not random tokens."""
        return self.is_ik

    def has(self, name: str) -> bool:
        """Whether the program `name` has been built beside `llama-bench`."""
        return shutil.which(self.program.with_name(name)) is not None

    def setups(self, case: Case) -> list[Setup]:
        both, neither = (True, False), (None,)
        unified = both if case.sequences > 1 and not self.is_ik else neither
        return [Setup(*each) for each in product(both, both if self.is_ik else neither, unified)]

    def describe(self) -> None:
        """Decode one token, which shows that the build loads the file, and note what it says of both."""
        record = self._bench(Case("probe", 0, 1), [])
        self.commit, self.model_type = (
            _quoted(str(record.get(key, "unknown"))) for key in ("build_commit", "model_type")
        )
        self.weights = round(self._positive(record, "model_n_params"))
        self.nbytes = round(self._positive(record, "model_size"))

    def rate(self, case: Case, setup: Setup) -> float:
        """Run a case in a new process, after the program's own warm-up, and return its tokens a second."""
        if case.sequences > 1:
            return self._batched_rate(case, setup)
        return 1e9 * case.timed_tokens / self._positive(self._bench(case, str(setup).split()), "avg_ns")

    def divergence(self, reference: Path, passage_tokens: int) -> float:
        """Return the mean KL divergence from the log-probabilities in `reference`, on that file's tokens."""
        sizes = ["-c", passage_tokens, "-b", passage_tokens]
        output = self._run(PERPLEXITY, [*sizes, "--kl-divergence-base", reference, "--kl-divergence"])
        if not (match := re.search(rf"^Mean +KLD: +(-?{_NUMBER}) ", output, re.MULTILINE)):
            raise self._unreadable(PERPLEXITY, "mean KL divergence", output)
        return float(match[1])

    def _bench(self, case: Case, flags: Sequence[str]) -> dict[str, Any]:
        sizes: list[object] = ["-p", case.prompt, "-n", case.steps]
        expected = {"n_threads": self.threads, "n_prompt": case.prompt, "n_gen": case.steps}
        if case.is_at_depth and self.is_ik:
            sizes = ["-p", 0, "-n", 0, "-gp", f"{case.prompt},{case.steps}"]
        elif case.is_at_depth:
            sizes = ["-p", 0, "-n", case.steps, "-d", case.prompt]
            expected |= {"n_prompt": 0, "n_depth": case.prompt}
        output = self._run(self.program.name, [*sizes, *flags, "-r", 1, "-o", "json"])
        try:
            (text,) = _RECORD.findall(output)
            record: dict[str, Any] = json.loads(text)
        except (ValueError, RecursionError):
            raise self._unreadable(self.program.name, "single JSON record", output) from None
        for key, wanted in expected.items():
            if (given := record.get(key)) != wanted:
                raise PeerFailure(f"{self.program} ran with {key} = {_quoted(repr(given))}, not {wanted}")
        return record

    def _batched_rate(self, case: Case, setup: Setup) -> float:
        flags = ["-fa", "on" if setup.flash_attention else "off"]
        flags += ["-rtr"] * bool(setup.repack) + ["-kvu"] * bool(setup.unified_cache)
        context = case.sequences * (case.prompt + case.steps)
        sizes = ["-c", context, "-npp", case.prompt, "-ntg", case.steps, "-npl", case.sequences]
        output = self._run(BATCHED_BENCH, [*sizes, *flags])
        # The columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG and S_TG.
        cells = case.prompt, case.steps, case.sequences, *[_NUMBER] * 4, f"({_NUMBER})"
        match = re.search("^" + "".join(rf"\| *{cell} *" for cell in cells) + r"\|", output, re.MULTILINE)
        if not match or not float(match[1]):
            raise self._unreadable(BATCHED_BENCH, f"speed for {case.sequences} sequences", output)
        return float(match[1])

    def _run(self, name: str, arguments: Sequence[object]) -> str:
        settle()
        shared = "-m", self.gguf, "-t", self.threads, "-ngl", 0
        done = _execute(program := self.program.with_name(name), [*shared, *arguments])
        if status := done.returncode:
            ending = f"exited with status {status}" if status > 0 else f"died ({signal.strsignal(-status)})"
            raise PeerFailure(f"{program} {ending} on {self.gguf}: {_quoted(done.stderr or done.stdout)}")
        return f"{done.stderr}\n{done.stdout}"

    def _positive(self, record: dict[str, Any], key: str) -> float:
        value = record.get(key)
        if not (isinstance(value, int | float) and 1 <= value < 2**63):
            raise PeerFailure(f"{self.program} reported {key} = {_quoted(repr(value))}")
        return value

    def _unreadable(self, name: str, wanted: str, output: str) -> PeerFailure:
        return PeerFailure(f"{self.program.with_name(name)} printed no {wanted}, but: {_quoted(output)}")


def find_peers(programs: Sequence[Path], gguf: Path, threads: int) -> list[Peer]:
    """Tell which project each `llama-bench` is from, by its options, and check that it runs the file."""
    if not gguf.is_file():
        raise ValueError(f"--gguf is {gguf}, which is not a file")
    if "," in str(gguf := gguf.absolute()):
        raise ValueError(f"--gguf is {gguf}; llama-bench would split that path at its comma")
    peers, counts = [], Counter[str]()
    for given in programs:
        if not (found := shutil.which(given) or shutil.which(given.absolute())):
            raise ValueError(f"--llama-bench is {given}, which is not a program")
        usage = _execute(program := Path(found).resolve(), ["--help"])
        if not (is_ik := "--run-time-repack" in usage.stdout) and "--n-depth" not in usage.stdout:
            raise ValueError(
                f"--llama-bench is {given}; it should be the llama-bench of llama.cpp, with --n-depth, or of "
                f"ik_llama.cpp, but its --help ends: {_quoted(usage.stderr or usage.stdout)}"
            )
        counts[project := "ik_llama.cpp" if is_ik else "llama.cpp"] += 1
        name = project if counts[project] == 1 else f"{project} #{counts[project]}"
        peers.append(Peer(name, program, gguf, threads, is_ik))
        peers[-1].describe()
    return peers


def gguf_bits_per_weight(peers: Sequence[Peer], tied_weights: int) -> float:
    """Return the bits a weight of the peers' file, which has `tied_weights` if its embeddings are tied."""
    peer = min(peers, key=lambda each: each.nbytes)
    # ik_llama.cpp counts a tied table twice. All that is left then is the file's size, header included.
    if (file_bytes := peer.gguf.stat().st_size) < peer.nbytes:
        return 8 * file_bytes / tied_weights
    return 8 * peer.nbytes / peer.weights


def _execute(program: Path, arguments: Sequence[object]) -> subprocess.CompletedProcess[str]:
    try:
        with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs
            return subprocess.run(
                [program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=LONGEST_RUN,
                cwd=folder,
            )
    except subprocess.TimeoutExpired:
        raise PeerFailure(f"{program} was stopped after {LONGEST_RUN:,} s") from None


def _quoted(output: str) -> str:
    """The end of what a peer printed, as one short line that is safe for a terminal."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return printable(" ".join(lines[-_QUOTED_LINES:])[-_QUOTED_CHARACTERS:]) or "nothing"
