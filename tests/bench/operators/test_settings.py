import pytest

from terrazzo.bench.harness import Options
from terrazzo.bench.operators.suite import parse_settings
from terrazzo.runtime.status import status


def test_the_defaults_cover_the_goals():
    settings = parse_settings(Options())
    assert settings.benchmarks[0].shapes == [(7168, 2048), (4096, 7168)]
    assert list(settings.batches) == [1, 2, 3, 4, 6, 8, 12, 16, 512]
    assert set(settings.threads) == {1, status()["allowed_cores"]}


def test_lists_are_parsed():
    settings = parse_settings(Options(op="linear", shape="8x16, 4X2", m="16,1,16", peers="numpy,torch-f32"))
    assert settings.shapes == [(8, 16), (4, 2)]
    assert settings.batches == [1, 16]
    assert settings.peers == {"numpy-f32", "torch-f32"}
    assert not parse_settings(Options(peers="none")).peers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "conv"}, "--op has 'conv'.*linear"),
        ({"shape": "128"}, "--shape has '128'.*NxK"),
        ({"shape": "0x128"}, "--shape has '0x128'"),
        ({"m": "1,-2"}, "--m has '-2'"),
        ({"m": ""}, "--m has ''"),
        ({"threads": "many"}, "--threads has 'many'"),
        ({"threads": "100000"}, "--threads has 100000.*at most"),
        ({"peers": "blas"}, "--peers has 'blas'.*numkong"),
        ({"seconds": float("nan")}, "--seconds is nan"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        parse_settings(Options(**options))
