"""The earlier builds that a bundle keeps, and going back to one."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.folder import locked, previous_manifest, read_intact, replace_bundle
from terrazzo.bundle.store.manifest import (
    HISTORY,
    SHORT,
    Build,
    Manifest,
    Rollback,
    binaries_of,
    builds_of,
    title_of,
)
from terrazzo.diagnostics import choose

KEPT = 8  # of each kernel and target


def _stored(folder: Path, build: Build) -> dict[str, bytes] | None:
    """A build's binaries by their paths, from the package or the history. None if any is damaged."""
    files = {}
    for binary in binaries_of(build):
        path, digest = binary["file"], binary["sha256"]
        data = read_intact(folder, path, digest) or read_intact(folder, f"{HISTORY}/{digest}", digest)
        if data is None:
            return None
        files[path] = data
    return files


def _differences(earlier: Build, current: Build) -> Iterator[str]:
    """Why the bundle's Python, or its C callers, could not call the earlier build as they call this one."""
    before, now = earlier["convention"], current["convention"]
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            yield f"its {key} was {before.get(key)}, and is now {now.get(key)}"
    offered = manifests.variants_of(earlier)
    for name, variant in manifests.variants_of(current).items():
        if (old := offered.get(name)) is None:
            yield f"it has no variant for {variant['arguments']}"
        elif old["writes"] != variant["writes"]:
            yield f"it writes to {old['writes']}, and not to {variant['writes']}"
        elif old["options"] != variant["options"]:  # a machine is checked only against the present ones
            yield f"it was compiled for {old['options']}, and not for {variant['options']}"


def _withdrawal(manifest: Manifest, build: Build) -> Rollback | None:
    """The rollback that took this build out, unless a later one put it back."""
    for each in reversed(manifest["rollbacks"]):
        if title_of(each) == title_of(build) and build["hash"] in (each["withdrawn"], each["restored"]):
            return each if each["withdrawn"] == build["hash"] else None
    return None


def _install(manifest: Manifest, files: dict[str, bytes], build: Build, binaries: dict[str, bytes]) -> None:
    """Put a build in place of the one for the same kernel and target."""
    builds = builds_of(manifest)
    for binary in binaries_of(builds[title_of(build)]):
        files.pop(binary["file"], None)
    files |= binaries
    manifest["builds"] = list((builds | {title_of(build): build}).values())


def _keep(folder: Path, manifest: Manifest, files: dict[str, bytes], earlier: list[Build]) -> None:
    """Make the latest of these builds the history, as far as their binaries are intact."""
    kept: list[Build] = []
    for build in reversed(earlier):
        rivals = [each["hash"] for each in manifest["builds"] + kept if title_of(each) == title_of(build)]
        if build["hash"] not in rivals and len(rivals) <= KEPT and (binaries := _stored(folder, build)):
            kept.insert(0, build)
            files |= {f"{HISTORY}/{each['sha256']}": binaries[each["file"]] for each in binaries_of(build)}
    manifest["history"] = kept


def inherit(folder: Path, previous: Manifest, manifest: Manifest, files: dict[str, bytes]) -> list[str]:
    """Give a new bundle the history of the one that it replaces. Returns notes for the user.

    A build that was rolled back does not return just because its source is still there.
    """
    manifest["rollbacks"], notes = previous["rollbacks"], []
    for title, build in builds_of(manifest).items():
        if withdrawal := _withdrawal(previous, build):
            note = f"{title}: this source gives the build that was rolled back ({withdrawal['reason']})"
            shipped = builds_of(previous).get(title)
            if shipped and not any(_differences(shipped, build)) and (binaries := _stored(folder, shipped)):
                _install(manifest, files, shipped, binaries)
                notes.append(f"{note}, so {shipped['hash'][:SHORT]} stays")
            else:
                notes.append(f"{note}, and it ships again, since no other suits")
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
        choose(kernel, [each["kernel"] for each in manifest["builds"]], "KERNEL")
        builds = {each["target"]: each for each in manifest["builds"] if each["kernel"] == kernel}
        current = builds[choose(target, builds, "--target")]
        earlier = _chosen(manifest, current, wanted)
        title = f"{title_of(current)} cannot go back to {earlier['hash'][:SHORT]}"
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
    if earlier["python_sha256"] != current["python_sha256"]:
        return record, ["the bundle's Python has changed since that build, and they were not tested together"]
    return record, []


def _chosen(manifest: Manifest, current: Build, wanted: str | None) -> Build:
    title = title_of(current)
    earlier = [each for each in manifest["history"] if title_of(each) == title]
    listed = f"the history has {', '.join(each['hash'][:SHORT] for each in earlier) or 'none'}"
    if wanted is None:
        if not (sound := [each for each in earlier if not _withdrawal(manifest, each)]):
            advice = f"; {listed}, rolled back before, which --to can name" if earlier else ""
            raise ValueError(f"{title} has no earlier build{advice}")
        return sound[-1]
    wanted = wanted.strip().lower()

    def matches(build: Build) -> bool:
        hashes = [build["hash"], *(binary["sha256"] for binary in binaries_of(build))]
        return len(wanted) >= 4 and any(each.startswith(wanted) for each in hashes)

    if len(found := list(filter(matches, earlier))) == 1:
        return found[0]
    if matches(current):
        raise ValueError(f"--to is {wanted!r:.80}, which names the build that is in use; {listed}")
    raise ValueError(f"--to is {wanted!r:.80}, which should name one earlier build of {title}; {listed}")


def _other_files(folder: Path, manifest: Manifest, replaced: Build) -> dict[str, bytes]:
    """Read the files that stay. Damage is refused, or the new manifest would record it as intact."""
    going, files = {each["file"] for each in binaries_of(replaced)}, {}
    for path, digest in manifest["files"].items():
        if path not in going and not path.startswith(f"{HISTORY}/"):
            if (data := read_intact(folder, path, digest)) is None:
                raise ValueError(f"{folder} is damaged: {path} is changed or missing; build it again")
            files[path] = data
    return files
