"""The earlier builds that a bundle keeps, and going back to one."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from terrazzo.bundle.choices import choose
from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.folder import locked, previous_manifest, read_intact, replace_bundle
from terrazzo.bundle.store.manifest import HISTORY, Build, Manifest, Rollback, binaries_of, builds_of

KEPT = 8  # of each kernel and target
SHORT = 12  # digits of a hash, when it is shown


def _same_kernel_and_target(first: Build | Rollback, second: Build | Rollback) -> bool:
    return (first["kernel"], first["target"]) == (second["kernel"], second["target"])


def _stored(folder: Path, build: Build) -> dict[str, bytes] | None:
    """A build's binaries by their paths, from the package or the history. None if any is damaged."""
    files = {}
    for binary in binaries_of(build):
        digest = binary["sha256"]
        data = read_intact(folder, binary["file"], digest) or read_intact(
            folder, f"{HISTORY}/{digest}", digest
        )
        if data is None:
            return None
        files[binary["file"]] = data
    return files


def _differences(earlier: Build, current: Build) -> Iterator[str]:
    """Why the bundle's Python, or its C callers, could not call the earlier build as they call this one."""
    before, now = earlier["convention"], current["convention"]
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            yield f"its {key} was {before.get(key)}, and is now {now.get(key)}"
    offered = {(each["flavour"], each["arguments"]): each for each in earlier["variants"]}
    for variant in current["variants"]:
        if (old := offered.get((variant["flavour"], variant["arguments"]))) is None:
            yield f"it has no variant for {variant['arguments']}"
        elif old["writes"] != variant["writes"]:
            yield f"it writes to {old['writes']}, and not to {variant['writes']}"
        elif old["options"] != variant["options"]:  # a machine is checked only against the present ones
            yield f"it was compiled for {old['options']}, and not for {variant['options']}"


def _withdrawal(manifest: Manifest, build: Build) -> Rollback | None:
    """The rollback that took this build out, unless a later one put it back."""
    steps = [
        each
        for each in manifest["rollbacks"]
        if _same_kernel_and_target(each, build) and build["hash"] in (each["withdrawn"], each["restored"])
    ]
    return steps[-1] if steps and steps[-1]["withdrawn"] == build["hash"] else None


def _install(manifest: Manifest, files: dict[str, bytes], build: Build, binaries: dict[str, bytes]) -> Build:
    """Put a build in place of the one for the same kernel and target, and return that one."""
    place = next(
        number for number, each in enumerate(manifest["builds"]) if _same_kernel_and_target(each, build)
    )
    replaced, manifest["builds"][place] = manifest["builds"][place], build
    for binary in binaries_of(replaced):
        files.pop(binary["file"], None)
    files |= binaries
    return replaced


def _keep(folder: Path, manifest: Manifest, files: dict[str, bytes], earlier: list[Build]) -> None:
    """Makes the latest of these builds the history, as far as their binaries are intact."""
    kept: list[Build] = []
    for build in reversed(earlier):
        rivals = [each["hash"] for each in manifest["builds"] + kept if _same_kernel_and_target(each, build)]
        if build["hash"] not in rivals and len(rivals) <= KEPT and (binaries := _stored(folder, build)):
            kept.insert(0, build)
            files |= {f"{HISTORY}/{each['sha256']}": binaries[each["file"]] for each in binaries_of(build)}
    manifest["history"] = kept


def inherit(folder: Path, previous: Manifest, manifest: Manifest, files: dict[str, bytes]) -> list[str]:
    """Gives a new bundle the history of the one that it replaces. Returns notes for the user.

    A build that was rolled back does not return just because its source is still there.
    """
    manifest["rollbacks"], notes = previous["rollbacks"], []
    for build in list(manifest["builds"]):
        if withdrawal := _withdrawal(previous, build):
            title = (
                f"{build['kernel']} for {build['target']}: this source gives the build that was rolled back"
            )
            shipped = builds_of(previous).get((build["kernel"], build["target"]))
            if shipped and not any(_differences(shipped, build)) and (binaries := _stored(folder, shipped)):
                _install(manifest, files, shipped, binaries)
                notes.append(f"{title} ({withdrawal['reason']}), so {shipped['hash'][:SHORT]} stays")
            else:
                notes.append(f"{title} ({withdrawal['reason']}), and it ships again, since no other suits")
    _keep(folder, manifest, files, previous["history"] + previous["builds"])
    return notes


def roll_back(
    folder: Path, kernel: str, target: str, wanted: str | None, reason: str
) -> tuple[Rollback, list[str]]:
    """Restore the build whose hash starts with `wanted`, or else the latest that was not rolled back."""
    manifests.read(folder)
    with locked(folder):
        manifest = previous_manifest(folder)
        assert manifest is not None
        builds = builds_of(manifest)
        choose(kernel, {name: None for name, _ in builds}, "KERNEL")
        current = builds[
            kernel, choose(target, [each for name, each in builds if name == kernel], "--target")
        ]
        earlier = _chosen(manifest, current, wanted)
        title = f"{kernel} for {target} cannot go back to {earlier['hash'][:SHORT]}"
        if difference := next(_differences(earlier, current), None):
            raise ValueError(f"{title}, whose calling convention differs: {difference}")
        if (binaries := _stored(folder, earlier)) is None:
            raise ValueError(f"{title}, whose binaries are damaged; `terrazzo verify` names them")
        files = _other_files(folder, manifest, current)
        _install(manifest, files, earlier, binaries)
        _keep(folder, manifest, files, [*manifest["history"], current])
        record: Rollback = {
            "kernel": kernel,
            "target": target,
            "withdrawn": current["hash"],
            "restored": earlier["hash"],
            "reason": reason,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        manifest["rollbacks"].append(record)
        replace_bundle(folder, manifest, files)
    is_same = earlier["python_sha256"] == current["python_sha256"]
    return record, [] if is_same else [
        "the bundle's Python has changed since that build, and they were not tested together"
    ]


def _chosen(manifest: Manifest, current: Build, wanted: str | None) -> Build:
    title = f"{current['kernel']} for {current['target']}"
    earlier = [each for each in manifest["history"] if _same_kernel_and_target(each, current)]
    listed = f"the history has {', '.join(each['hash'][:SHORT] for each in earlier) or 'none'}"
    if wanted is None:
        if not (sound := [each for each in earlier if not _withdrawal(manifest, each)]):
            advice = f"; {listed}, rolled back before, which --to can name" if earlier else ""
            raise ValueError(f"{title} has no earlier build{advice}")
        return sound[-1]
    wanted = wanted.strip().lower()

    def matches(build: Build) -> bool:
        return any(
            each.startswith(wanted) for each in (build["hash"], *(b["sha256"] for b in binaries_of(build)))
        )

    found = list(filter(matches, earlier))
    if len(wanted) < 4 or len(found) != 1:
        problem = (
            "names the build that is in use"
            if len(wanted) >= 4 and matches(current)
            else f"should name one earlier build of {title}"
        )
        raise ValueError(f"--to is {wanted!r:.80}, which {problem}; {listed}")
    return found[0]


def _other_files(folder: Path, manifest: Manifest, replaced: Build) -> dict[str, bytes]:
    """Read the files that stay. Damage is refused, or the new manifest would record it as intact."""
    going, files = {each["file"] for each in binaries_of(replaced)}, {}
    for path, digest in manifest["files"].items():
        if path not in going and not path.startswith(f"{HISTORY}/"):
            if (data := read_intact(folder, path, digest)) is None:
                raise ValueError(f"{folder} is damaged: {path} is changed or missing; build it again")
            files[path] = data
    return files
