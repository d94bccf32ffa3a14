"""The files that follow from the manifest: the index that the library reads, and Hugging Face's metadata."""

import base64
import json
from collections.abc import Mapping

from terrazzo.bundle.store.manifest import PACKAGE, Manifest, canonical, sha256

INDEX, METADATA = f"{PACKAGE}/index.tsv", f"{PACKAGE}/metadata.json"


def index(manifest: Manifest) -> bytes:
    lines = [["bundle", manifest["name"].replace("-", "_")]]
    for each in manifest["flavours"]:
        needs = [" ".join(each["features"]), " ".join(each["caps"])]
        lines.append(
            ["flavour", each["name"], each["platform"], *needs, json.dumps(each["facts"], sort_keys=True)]
        )
    for build in manifest["builds"]:
        for variant in build["variants"]:
            file = variant["binaries"][0]["file"].removeprefix(f"{PACKAGE}/")
            writes = " ".join(variant["writes"])
            lines.append(["variant", variant["flavour"], build["kernel"], variant["arguments"], file, writes])
    return "".join("\t".join(line) + "\n" for line in lines).encode()


def metadata(manifest: Manifest, hashes: Mapping[str, str]) -> bytes:
    """`kernels` imports a package once for each id, so the id follows from all of its files."""
    digests = {
        path.removeprefix(f"{PACKAGE}/"): base64.b64encode(bytes.fromhex(digest)).decode()
        for path, digest in hashes.items()
        if path.startswith(f"{PACKAGE}/") and path != METADATA
    }
    return canonical(
        {
            "name": manifest["name"],
            "id": f"_{manifest['name'].replace('-', '_')}_{sha256(canonical(digests))[:16]}",
            "version": manifest["version"],
            "license": manifest["license"],
            "python-depends": [],
            "backend": {"type": "cpu"},  # it is required, and a universal build's is not looked at
            "digest": {"algorithm": "sha256", "files": digests},
        }
    )
