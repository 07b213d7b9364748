"""`python -m mock_h100 ARGUMENTS` runs `python ARGUMENTS` on the mock, which it first builds if need be."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
BUILT = Path(sys.prefix) / "mock_h100"
PACKAGES = Path(sysconfig.get_path("purelib"))
LIBRARIES = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libnccl.so.2")


def find(name: str) -> Path:
    found = next((PACKAGES / "nvidia").rglob(name), None)
    if found is None:
        sys.exit(f"{name} is not installed. The mock needs a CUDA 13 build of torch: run `make test-cuda`.")
    return found


def defined_in(header: str, macro: str) -> int:
    return int(re.findall(rf"#define\s+{macro}\s+(\d+)", find(header).read_text())[0])


def functions_of(binary: Path, *options: str) -> set[str]:
    listing = subprocess.check_output(["nm", "--defined-only", *options, binary], text=True)
    return set(re.findall(r" [TW] (\w+)", listing))


def build() -> None:
    """Every function of CUDA's libraries that `native/` does not define gets a body that returns success."""
    BUILT.mkdir(exist_ok=True)
    major, minor, patch = (defined_in("cudnn_version.h", f"CUDNN_{part}") for part in ("MAJOR", "MINOR", "PATCHLEVEL"))
    compiler = ["gcc", "-O1", "-Wall", "-Werror", "-fPIC", "-shared", f"-I{find('cuda.h').parent}"]
    compiler.append(f"-I{PACKAGES / 'triton/backends/nvidia/include'}")  # It has the headers under crt/.
    compiler.append(f"-DCUDNN_RELEASE={10000 * major + 100 * minor + patch}")
    compiler.append(f"-DNCCL_RELEASE={defined_in('nccl.h', 'NCCL_VERSION_CODE')}")
    sources, driver = [path for path in SOURCES.glob("*.c") if path.name != "nvml.c"], BUILT / "libcuda.so.1"
    subprocess.run([*compiler, *sources, "-o", driver], check=True)

    names = {name for library in LIBRARIES for name in functions_of(find(library), "-D")}
    names = {name for name in names if re.match("(__)?(cuda|cublas|cudnn|nccl)", name)}
    names |= set(re.findall(r"\bcu[A-Z]\w+", find("cuda.h").read_text()))
    rest = BUILT / "rest.c"
    rest.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(names - functions_of(driver))))
    subprocess.run([*compiler, *sources, rest, f"-Wl,-soname,{driver.name}", "-o", driver], check=True)
    (BUILT / "libcuda.so").unlink(missing_ok=True)
    (BUILT / "libcuda.so").symlink_to(driver.name)  # Triton links against this name.
    subprocess.run([*compiler, SOURCES / "nvml.c", "-Wl,-soname,libnvidia-ml.so.1", "-o", _nvml()], check=True)


def _nvml() -> Path:
    return BUILT / "libnvidia-ml.so.1"


def main() -> None:
    newest = max(path.stat().st_mtime for path in (*SOURCES.iterdir(), Path(__file__), find("nccl.h")))
    if not _nvml().exists() or _nvml().stat().st_mtime < newest:
        build()
    variables = {
        "LD_PRELOAD": f"{BUILT / 'libcuda.so.1'}:{_nvml()}",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(SOURCES.parent.parent),
        "DS_ACCELERATOR": "cuda",
        "OMP_NUM_THREADS": "1",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TRITON_LIBCUDA_PATH": str(BUILT),
        # Nothing that is compiled or tuned on the mock may reach a real card's cache.
        "TRITON_CACHE_DIR": str(BUILT / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILT / "inductor"),
        "TORCH_EXTENSIONS_DIR": str(BUILT / "extensions"),
        "CUTE_DSL_ARCH": "sm_90a",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    os.execve(sys.executable, [sys.executable, "-X", "faulthandler", *sys.argv[1:]], os.environ | variables)


if __name__ == "__main__":
    main()
