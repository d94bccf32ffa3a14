"""Stands in for the programs of llama.cpp and ik_llama.cpp: it takes their options, and prints as they do.

`build` makes a folder of scripts, each of which calls `main`. A token takes the time that `settings` give it.
"""

import argparse
import json
import os
import sys
from pathlib import Path

PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-perplexity")


def build(folder, *, is_ik=False, programs=PROGRAMS, **settings):
    """`rates` are tokens a second by set-up, `record` overrides fields, and `code` runs before each test."""
    folder.mkdir()
    settings = {"is_ik": is_ik, "rates": {}, "weights": 1000, "record": {}, "code": ""} | settings
    for name in programs:
        (folder / name).write_text(
            f"#!/bin/sh\nexec '{sys.executable}' -IS '{__file__}' '{folder}' {name} \"$@\"\n"
        )
        (folder / name).chmod(0o755)
    (folder / "settings.json").write_text(json.dumps(settings))
    return folder / "llama-bench"


def calls(program):
    """The options of each test that the programs of this folder have run, and the cores that it was given."""
    return [json.loads(line) for line in program.with_name("calls").read_text().splitlines()]


def parser_of(name, is_ik):
    parser = argparse.ArgumentParser(name, allow_abbrev=False)
    parser.add_argument("-m", required=True)
    numbers = ["-t", "-ngl"]
    if name == "llama-bench":
        numbers += ["-p", "-n", "-r", "-fa"]
        parser.add_argument("-o", choices=["json"])
        parser.add_argument(*(["-rtr", "--run-time-repack"] if is_ik else ["-d", "--n-depth"]), type=int)
        if is_ik:
            parser.add_argument("-gp")
    elif name == "llama-batched-bench":
        numbers += ["-c", "-npp", "-ntg", "-npl"]
        parser.add_argument("-fa", type=["off", "on"].index)
        parser.add_argument("-rtr" if is_ik else "-kvu", action="store_true")
    else:
        numbers += ["-c", "-b"]
        parser.add_argument("--kl-divergence", action="store_true")
        parser.add_argument("--kl-divergence-base")
    for flag in numbers:
        parser.add_argument(flag, type=int)
    return parser


def main(folder, name, *arguments):
    settings = json.loads(Path(folder, "settings.json").read_text())
    given = vars(parser_of(name, settings["is_ik"]).parse_args(arguments))
    given["rtr"] = int(given.pop("run_time_repack", 0) or given.get("rtr", 0))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    with open(Path(folder, "calls"), "a") as log:
        print(json.dumps(given | {"program": name, "cores": cores}), file=log)
    exec(settings["code"], globals(), given)
    rate = settings["rates"].get(f"{given.get('fa')}{given['rtr']}", 10)

    if name == "llama-perplexity":
        Path(folder, "base").write_bytes(Path(given["kl_divergence_base"]).read_bytes())
        print("====== KL divergence statistics ======\nMean    KLD:   0.123456 ±   0.002000")
    elif name == "llama-batched-bench":
        sizes = given["npp"], given["ntg"], given["npl"], given["c"]
        print("|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s | T s | S t/s |")
        row = "|{:6} | {:6} | {:4} | {:6} |    0.100 |   777.00 |    0.200 | {:8.2f} |    0.300 |   888.00 |"
        print(row.format(*sizes, rate), file=sys.stderr if settings["is_ik"] else sys.stdout)
    else:
        prompt, steps = map(int, given["gp"].split(",")) if given.get("gp") else (given["p"], given["n"])
        record = {"build_commit": "abc1234", "model_type": "tiny Q4_0", "n_threads": given["t"]}
        record |= {"model_n_params": settings["weights"], "model_size": settings["weights"] * 9 // 16}
        record |= {"n_prompt": prompt, "n_gen": steps, "n_depth": given.get("n_depth") or 0}
        record |= {"avg_ns": round(1e9 * (steps or prompt) / rate)} | settings["record"]
        noise = "\n============ Repacked 15 tensors" if given["rtr"] else ""
        print(json.dumps([record], indent=2).replace("[", f"[{noise}", 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
