"""Usage: build.py FOLDER. Makes stand-ins, in FOLDER/lib, for the ROCm libraries that the plugin in FOLDER links to.

Every function that hip.c and blas.c do not define just succeeds.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

SYSTEM = r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.|ld-linux"


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder):
    plugins = [
        *folder.glob("jax_plugins/*/*.so"),
        *folder.glob("jax_rocm*/_triton.so"),
        *folder.glob("jax_rocm*/rocm_*.so"),
    ]
    needed = set(re.findall(r"Shared library: \[(.*)\]", output("readelf", "--dynamic", *plugins)))
    hip, rest = {}, {}  # From each symbol to its version, if any plugin asks for one
    for name, version in sorted(re.findall(r" U (\w+)@?(\S*)", output("nm", "--dynamic", *plugins))):
        if not re.match(r"GLIBC|CXXABI|GCC_", version) and not re.match(r"_?Py", name):
            (hip if re.match(r"_*hip[A-Z]", name) else rest)[name] = version
    (lib := folder / "lib").mkdir(exist_ok=True)
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/amd/include"
    for library in (name for name in needed if not re.match(SYSTEM, name)):
        own = hip if "amdhip" in library else rest
        versions = {
            version: "; ".join(name for name in own if own[name] == version) for version in own.values() if version
        }
        (lib / "stubs.c").write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in own))
        (lib / "stubs.map").write_text("".join(f"{v} {{ global: {names}; }};\n" for v, names in versions.items()))
        sources = [lib / "stubs.c", Path(__file__).with_name("hip.c" if own is hip else "blas.c")]
        link = f"-Wl,-soname,{library},--version-script={lib / 'stubs.map'}"
        output("cc", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-I", headers, link, *sources, "-o", lib / library)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
