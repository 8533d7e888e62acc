"""Rewrites the compile commands of a build for clang-tidy: each file once, and the common headers precompiled."""

import json
import re
import subprocess
import sys
from pathlib import Path

COMMON = (
    "Mila/Compute/Compute.hpp",
    "fmt/format.h",
    "nlohmann/json.hpp",
    "gmock/gmock.h",
    "fstream",
    "future",
    "random",
)
# These copies of files that other targets compile too are not read.
REPEATED = re.compile(r"plugin-other-abi\.dir/Unity|(allocators|torch)-2\.11")
# These read the library's headers in full, and check them for all.
WHOLE = re.compile(r"(MilaComputeCore|tests-host|plugin-other-abi)\.dir")
QUIET = "--system-header-prefix=Mila/"


def main() -> None:
    database = Path(sys.argv[1], "compile_commands.json").resolve()
    header = database.with_name("Common.hpp")
    header.write_text("".join(f"#include <{name}>\n" for name in COMMON))
    options = ("-std=c++20", "-fPIC", "-ISrc", "-DFMT_HEADER_ONLY=1", "-DGTEST_LINKED_AS_SHARED_LIBRARY=1", QUIET)
    subprocess.run(("clang++", *options, "-fpch-instantiate-templates", "-c", header, f"-o{header}.pch"), check=True)
    units = {}
    for unit in json.loads(database.read_text()):
        if REPEATED.search(unit["output"]):
            continue
        if ".modmap" in unit["command"]:
            unit["command"] += f" {QUIET}"
        elif not WHOLE.search(unit["output"]):
            unit["command"] += f" -fPIC -include-pch {header}.pch"
        units.setdefault(unit["file"], unit)
    database.write_text(json.dumps(list(units.values())))


if __name__ == "__main__":
    main()
