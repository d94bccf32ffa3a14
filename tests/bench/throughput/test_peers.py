from pathlib import Path
from types import SimpleNamespace

import pytest
from bench.throughput import fake_llama

from terrazzo.bench.throughput import peers
from terrazzo.bench.throughput.cases import CASES
from terrazzo.bench.throughput.peers import PeerFailure, Setup, find_peers, gguf_bits_per_weight
from terrazzo.bench.throughput.rounds import entries_for, time_case

ENGINE = SimpleNamespace(rate=lambda case, seed: [1.0, 90.0, 60.0, 75.0][seed])


def timed(case, found, rounds=3, in_decode=()):
    entries = entries_for(CASES[case], found, dict(in_decode))
    return time_case(CASES[case], ENGINE, entries, rounds, lambda message: None)


@pytest.mark.parametrize("is_ik", [False, True])
def test_each_case_is_asked_for_in_the_peers_own_options(tmp_path, gguf, is_ik):
    program = fake_llama.build(tmp_path / "a build", is_ik=is_ik, rates={"00": 40, "01": 40})
    (peer,) = find_peers([program], gguf, 3)
    assert peer.name == ("ik_llama.cpp" if is_ik else "llama.cpp")
    for case in CASES.values():
        assert peer.rate(case, Setup(False, is_ik or None)) == pytest.approx(40)
    _, prefill, decode, context, batch = calls = fake_llama.calls(program)
    assert all((each["t"], each["m"], each["ngl"]) == (3, str(gguf), 0) for each in calls)
    assert all(each["rtr"] == is_ik for each in calls[1:])
    assert (prefill["p"], prefill["n"], decode["p"], decode["n"]) == (512, 0, 0, 64)
    assert context["gp"] == "2048,64" if is_ik else (context["n_depth"], context["n"]) == (2048, 64)
    assert (batch["npl"], batch["npp"], batch["ntg"]) == (8, 8, 32) and batch["c"] >= 8 * 40


def test_a_tied_table_that_a_peer_counts_twice_is_counted_once(tmp_path, gguf):
    gguf.write_bytes(bytes(920))
    twice = fake_llama.build(tmp_path / "twice", is_ik=True, weights=2000, record={"model_size": 1300})
    found = find_peers([twice, fake_llama.build(tmp_path / "once", weights=1600)], gguf, 1)
    assert (gguf_bits_per_weight(found, 1600), gguf_bits_per_weight(found[:1], 1600)) == (4.5, 4.6)


def test_rounds_narrow_to_each_peers_best_setup(tmp_path, gguf):
    first = fake_llama.build(tmp_path / "first", rates={"10": 20, "00": 30})
    second = fake_llama.build(tmp_path / "second", is_ik=True, rates={"11": 48, "10": 47, "01": 50, "00": 5})
    result = timed("decode", found := find_peers([first, second], gguf, 1))
    best = {name: str(each.setup) for name, each in result.best.items()}
    assert best == {"llama.cpp": "-fa 0", "ik_llama.cpp": "-fa 0 -rtr 1"}
    assert [len(each.rates) for each in result.entries] == [1, 3, 2, 1, 3, 1]
    assert result.ratio == pytest.approx(75 / 50)
    at_depth = [str(each.setup) for each in entries_for(CASES["context"], found, result.best)]
    assert at_depth == ["-fa 1", "-fa 0", "-fa 1 -rtr 1", "-fa 0 -rtr 1"]


def test_a_setup_that_fails_is_dropped_and_a_peer_that_fails_leaves_no_ratio(tmp_path, gguf):
    sound = fake_llama.build(tmp_path / "sound", code="assert fa != 1")
    broken = fake_llama.build(tmp_path / "broken", code="assert not p")
    found = find_peers([sound, broken], gguf, 1)
    assert [each.name for each in found] == ["llama.cpp", "llama.cpp #2"]
    alone = timed("prefill", found[:1], rounds=1)
    assert alone.ratio == pytest.approx(9) and "AssertionError" in alone.entries[0].failure
    assert timed("prefill", found, rounds=1).ratio is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"code": "sys.exit('failed to load \\x1b[2J')"}, r"status 1 on .*gguf: failed to load \\x1b\[2J$"),
        ({"code": "os.kill(os.getpid(), 9)"}, r"died \(Killed"),
        ({"code": "os.write(1, b'\\xff' * 9999); sys.exit()"}, "no single JSON record, but: \ufffd{400}$"),
        ({"code": "print('{\\n\"a\": \\n}'); sys.exit()"}, "no single JSON record"),
        ({"record": {"n_threads": 4}}, "ran with n_threads = 4, not 1"),
        ({"record": {"model_size": float("nan")}}, "reported model_size = nan"),
        ({"record": {"model_n_params": "many"}}, "reported model_n_params = 'many'"),
    ],
)
def test_a_peer_that_cannot_run_the_file_is_quoted_safely(tmp_path, gguf, settings, message):
    with pytest.raises(PeerFailure, match=message):
        find_peers([fake_llama.build(tmp_path / "build", **settings)], gguf, 1)


def test_a_peer_finds_a_relative_path_and_leaves_no_log(tmp_path, gguf, monkeypatch):
    program = fake_llama.build(tmp_path / "build", code="os.stat(m); Path('llama.log').touch()")
    monkeypatch.chdir(tmp_path)
    find_peers([program], Path(gguf.name), 1)
    assert not Path("llama.log").exists()


def test_a_peer_that_hangs_is_stopped(tmp_path, gguf, monkeypatch):
    program = fake_llama.build(tmp_path / "build", code="p and __import__('time').sleep(60)")
    (peer,) = find_peers([program], gguf, 1)
    monkeypatch.setattr(peers, "LONGEST_RUN", 0.05)
    with pytest.raises(PeerFailure, match="was stopped after"):
        peer.rate(CASES["prefill"], Setup(True))


def test_what_is_not_llama_bench_or_a_file_is_refused(tmp_path, gguf, monkeypatch):
    program = fake_llama.build(tmp_path / "build")
    (with_comma := tmp_path / "a,b.gguf").touch()
    for given, file, message in [
        (program.parent, gguf, "which is not a program"),
        (program.with_name("llama-perplexity"), gguf, "it should be the llama-bench of"),
        (program, tmp_path, "which is not a file"),
        (program, with_comma, "at its comma"),
    ]:
        with pytest.raises(ValueError, match=message):
            find_peers([given], file, 1)
    monkeypatch.chdir(program.parent)
    assert find_peers([Path("./llama-bench")], gguf, 1)[0].program == program.resolve()
