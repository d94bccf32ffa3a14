"""The suite of `--model` with `--llama-bench`, or with `--peers none`: checks the options, and runs it."""

from collections.abc import Iterator, Sequence

from terrazzo.bench.harness import Options, Progress, split_list
from terrazzo.bench.operators import roofline
from terrazzo.bench.report import Report
from terrazzo.bench.throughput.cases import CASES, DECODE, Case
from terrazzo.bench.throughput.footprint import Footprint, footprint_of
from terrazzo.bench.throughput.ours import TimedEngine
from terrazzo.bench.throughput.peers import BATCHED_BENCH, PERPLEXITY, Peer, find_peers
from terrazzo.bench.throughput.quality import Reference
from terrazzo.bench.throughput.rounds import Result, entries_for, time_case
from terrazzo.bench.throughput.summary import Bandwidth, Settings, Summary
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import choose
from terrazzo.models.loading import load_model
from terrazzo.runtime import set_num_threads

# Converters add and drop a few tensors. A larger difference in the number of weights means another model.
_SAME_SIZE = 0.05


def run(options: Options, progress: Progress) -> Report:
    name, threads, cases = str(options.model), max(options.thread_counts()), _chosen_cases(options)
    set_num_threads(threads)
    peers = _peers(options, cases, threads)
    progress(f"Loading {name}")
    checkpoint = Checkpoint(name)
    reference = _reference(options, checkpoint)
    scheme = None if checkpoint.is_quantized and not options.is_given("scheme") else options.scheme
    engine = TimedEngine(checkpoint, scheme, options.precision, options.head_scheme)
    footprint = footprint_of(engine.model)
    _check_cases(name, cases, engine.max_context)
    _check_same_model(name, footprint, peers, reference, engine.vocab_size)

    results: dict[str, Result] = {}
    bandwidth = quality = None
    for case, rivals in _pairings(cases, peers, footprint.has_experts):
        entries = entries_for(case, rivals, results[DECODE.name].best if DECODE.name in results else {})
        results[case.name] = result = time_case(case, engine, entries, options.rounds, progress)
        if case.name == DECODE.name:
            bandwidth = Bandwidth(footprint.step_bytes * result.rate, roofline.read_bandwidth())
    if reference is not None:
        exact = None
        if options.precision != "exact":
            exact = load_model(checkpoint, scheme=scheme, head_scheme=options.head_scheme)
        scorers = [each for each in peers if each.has(PERPLEXITY)]
        quality = reference.measure(engine, exact, scorers, progress)

    settings = Settings(
        name, scheme, options.head_scheme, options.precision, engine.kv_cache_dtype.name, threads
    )
    return Summary(settings, footprint, peers, list(results.values()), bandwidth, quality).report()


def _chosen_cases(options: Options) -> list[Case]:
    if options.cases == "none":
        return []
    names = CASES if options.cases is None else split_list(options.cases)
    chosen = {choose(each, CASES, "--cases") for each in names}
    return [case for name, case in CASES.items() if name in chosen]


def _peers(options: Options, cases: Sequence[Case], threads: int) -> list[Peer]:
    if bool(options.llama_bench) != (options.gguf is not None):
        raise ValueError("--llama-bench and --gguf go together: a peer, and the model in its format")
    if options.gguf is None:
        return []
    peers = find_peers(options.llama_bench or (), options.gguf, threads)
    for peer in peers:
        if any(case.sequences > 1 for case in cases) and not peer.has(BATCHED_BENCH):
            raise ValueError(
                f"{peer.program.parent} has no {BATCHED_BENCH}; build it, or leave batch out of --cases"
            )
    if options.text is not None and not any(each.has(PERPLEXITY) for each in peers):
        raise ValueError(f"--text needs {PERPLEXITY} beside at least one --llama-bench; build it")
    return peers


def _reference(options: Options, checkpoint: Checkpoint) -> Reference | None:
    if options.text is not None:
        return Reference(Checkpoint(options.original) if options.original else checkpoint, options.text)
    if options.original is not None:
        raise ValueError("--original is only for the KL divergence, which needs --text")
    return None


def _check_cases(name: str, cases: Sequence[Case], max_context: int) -> None:
    for case in cases:
        if (needed := max(case.prompt, 1) + case.steps + 1) > max_context:
            raise ValueError(
                f"{name} has a context of {max_context:,} tokens, and the case {case.name} needs {needed:,}; "
                "leave it out of --cases"
            )


def _check_same_model(
    name: str, footprint: Footprint, peers: Sequence[Peer], reference: Reference | None, vocab_size: int
) -> None:
    if reference is not None and reference.model.vocab_size != vocab_size:
        raise ValueError(
            f"--original has a vocabulary of {reference.model.vocab_size:,}, and {name} of {vocab_size:,}; "
            "it should be the same model"
        )
    sizes = footprint.weights, footprint.weights + footprint.table_weights  # with a tied table, and without
    for peer in peers:
        if all(abs(peer.weights / size - 1) > _SAME_SIZE for size in sizes):
            raise ValueError(
                f"{peer.gguf} has {peer.weights:,} weights, and {name} multiplies by {footprint.weights:,}; "
                "--gguf should be the same model"
            )


def _pairings(
    cases: Sequence[Case], peers: Sequence[Peer], has_experts: bool
) -> Iterator[tuple[Case, Sequence[Peer]]]:
    """Give each case its peers. Equal sequences read far fewer experts, so they are a case of their own."""
    for case in cases:
        is_apart = has_experts and case.sequences > 1
        yield case, [each for each in peers if not (is_apart and each.batches_are_uniform)]
        if is_apart and (uniform := [each for each in peers if each.batches_are_uniform]):
            yield case.uniform(), uniform
