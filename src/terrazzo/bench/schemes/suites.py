"""A suite for each scheme, at the batch sizes that its goals name."""

from collections.abc import Iterator, Sequence
from functools import partial

from terrazzo.bench import operands
from terrazzo.bench.accuracy import Array, Rows
from terrazzo.bench.linear.goals import Lead, bandwidth_goals, lead_goals
from terrazzo.bench.linear.ours import BF16_OUTPUT_ERROR
from terrazzo.bench.linear.problem import Activations, LinearProblem
from terrazzo.bench.report import Goal, Measurement
from terrazzo.bench.rotation import Rotation, aligned_copy
from terrazzo.bench.schemes.peers import INT8_PEERS, four_bit_peers
from terrazzo.bench.suite import Contender, Entry, Shape, Suite
from terrazzo.formats import SCHEMES, Scheme
from terrazzo.ops import QuantizedTensor, linear, quantize
from terrazzo.ops.quantization.reference import dequantize, pack_codes, unpack_codes

FOUR_BIT_BANDWIDTH_SHARE = 0.55
_INT8_LEADS = [Lead(f"M = {m}", [m], "terrazzo", 1.1, ["numkong-int8"], "numkong") for m in (1, 16, 512)]
_FOUR_BIT_LEADS = [
    Lead("M = 1", [1], "terrazzo", 1.2, ["onnxruntime-f32"], "onnxruntime in f32"),
    Lead("M = 1, to rounded activations", [1], "terrazzo", 1.2, ["onnxruntime-int8"], "onnxruntime in int8"),
]


def _rows(data: Array, scale: Array, scheme: Scheme) -> Rows:
    return lambda rows: dequantize(data[rows], scale[rows], scheme)


def _problems(
    scheme: Scheme, named: Sequence[int], shape: Shape, batches: Sequence[int]
) -> dict[str, LinearProblem]:
    """Of several batch sizes, only those that the goals name run. An odd K has no 4-bit form."""
    n, k = shape
    if k % scheme.codes_per_byte:
        return {}
    weight = quantize(operands.weights(n, k), scheme)
    activations = {m: operands.activations(m, k) for m in [m for m in batches if m in named] or batches}
    return {f"{n}x{k} {scheme}": LinearProblem(unpack_codes(weight.data, scheme), weight.scale, activations)}


def _ours(scheme: Scheme, x_form: str, problem: LinearProblem, threads: int) -> Entry:
    def convert(x: Array) -> Activations:
        if x_form not in SCHEMES:
            return Activations(aligned_copy(x.astype(x_form)), x.__getitem__)
        quantized = quantize(x, x_form)
        return Activations(quantized, _rows(quantized.data, quantized.scale, quantized.scheme))

    data = pack_codes(problem.codes, scheme)
    return problem.entry(
        f"{x_form} activations, {scheme} weights packed",
        weights=Rotation(
            QuantizedTensor(data, problem.scale, scheme).packed, lambda _: data.nbytes + problem.scale.nbytes
        ),
        weight_rows=_rows(data, problem.scale, scheme),
        convert=convert,
        multiply=linear,
    )


def _four_bit_goals(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    yield from bandwidth_goals(measurements, FOUR_BIT_BANDWIDTH_SHARE)
    yield from lead_goals(measurements, _FOUR_BIT_LEADS)


def _four_bit_suite(name: str, scheme: Scheme) -> Suite[LinearProblem]:
    ours: list[Contender[LinearProblem]] = [
        Contender("terrazzo", partial(_ours, scheme, "bfloat16"), BF16_OUTPUT_ERROR),
        Contender("terrazzo-f32", partial(_ours, scheme, "float32"), 1e-5),
    ]
    contenders = [*ours, *four_bit_peers(scheme.block[1] or 0)]
    return Suite(
        name, ("N", "K"), [(7168, 2048)], partial(_problems, scheme, [1]), contenders, _four_bit_goals
    )


_INT8 = SCHEMES["int8-row"]
SCHEME_SUITES = {
    suite.name: suite
    for suite in (
        Suite(
            "linear-int8",
            ("N", "K"),
            [(7168, 2048)],
            partial(_problems, _INT8, [1, 16, 512]),
            [Contender("terrazzo", partial(_ours, _INT8, _INT8.name), BF16_OUTPUT_ERROR), *INT8_PEERS],
            partial(lead_goals, leads=_INT8_LEADS),
        ),
        _four_bit_suite("linear-int4", SCHEMES["int4-group128"]),
        _four_bit_suite("linear-mxfp4", SCHEMES["mxfp4"]),
    )
}
