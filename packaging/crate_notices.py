"""Prints the licences of the crates that are linked into ferry, for a package's copyright file."""

import json
import subprocess
from pathlib import Path


def cargo(*words: str) -> str:
    return subprocess.check_output(["cargo", *words, "--locked"], text=True)


def main() -> None:
    tree = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}
    metadata = json.loads(cargo("metadata", "--format-version", "1"))

    print("ferry's binaries hold Rust's standard library (MIT OR Apache-2.0), and these crates:\n")
    users: dict[str, list[str]] = {}
    for crate in metadata["packages"]:
        if (crate["name"], f"v{crate['version']}") not in linked:
            continue
        print(f"  {crate['name']} {crate['version']}: {crate['license']}")
        for file in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            name = file.name.upper()
            # Debian has the Apache licence in /usr/share/common-licenses.
            if name.startswith(("LICEN", "COPYING", "NOTICE")) and "APACHE" not in name and file.is_file():
                users.setdefault(file.read_text(errors="replace").strip(), []).append(crate["name"])
    for text, names in users.items():
        print(f"\n==== {', '.join(names)}\n\n{text}")


if __name__ == "__main__":
    main()
