"""`python -m mock_h100 ARGUMENTS` runs `python ARGUMENTS` on the mock, which it first builds if need be."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
BUILT = Path(sys.prefix) / "mock_h100"
DRIVER = BUILT / "libcuda.so.1"  # This one library also stands in for all of `LIBRARIES`.
NVML = BUILT / "libnvidia-ml.so.1"
PACKAGES = Path(sysconfig.get_path("purelib"))
LIBRARIES = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libnccl.so.2")


def nvidia_file(name: str) -> Path:
    """Returns a header or a library from NVIDIA's wheels, which a CUDA build of torch installs."""
    path = next((PACKAGES / "nvidia").rglob(name), None)
    if path is None:
        sys.exit(f"{name} is not installed. The mock needs a CUDA 13 build of torch: run `make test-cuda`.")
    return path


def macro_value(header: str, macro: str) -> int:
    return int(re.findall(rf"#define\s+{macro}\s+(\d+)", nvidia_file(header).read_text())[0])


def functions_of(binary: Path, *options: str) -> set[str]:
    """Returns the names of the functions that a binary defines. `options` are those of `nm`."""
    listing = subprocess.check_output(["nm", "--defined-only", *options, binary], text=True)
    return set(re.findall(r" [TW] (\w+)", listing))


def compiler_command() -> list[str]:
    """Returns the start of a gcc command. The mock reports the versions of the installed cuDNN and NCCL."""
    major, minor, patch = (macro_value("cudnn_version.h", f"CUDNN_{part}") for part in ("MAJOR", "MINOR", "PATCHLEVEL"))
    command = ["gcc", "-O1", "-Wall", "-Werror", "-fPIC", "-shared"]
    command.append(f"-I{nvidia_file('cuda.h').parent}")
    command.append(f"-I{PACKAGES / 'triton/backends/nvidia/include'}")  # Triton has the headers under crt/.
    command.append(f"-DCUDNN_RELEASE={10000 * major + 100 * minor + patch}")
    command.append(f"-DNCCL_RELEASE={macro_value('nccl.h', 'NCCL_VERSION_CODE')}")
    return command


def cuda_function_names() -> set[str]:
    """Returns the names of all functions of CUDA's driver and of `LIBRARIES`."""
    names = set(re.findall(r"\bcu[A-Z]\w+", nvidia_file("cuda.h").read_text()))
    for library in LIBRARIES:
        exported = functions_of(nvidia_file(library), "-D")
        names |= {name for name in exported if re.match("(__)?(cuda|cublas|cudnn|nccl)", name)}
    return names


def build() -> None:
    """Builds the mock. Every function of CUDA's libraries that `native/` does not define only returns success."""
    BUILT.mkdir(exist_ok=True)
    compiler = compiler_command()
    sources = [path for path in SOURCES.glob("*.c") if path.name != "nvml.c"]
    subprocess.run([*compiler, *sources, "-o", DRIVER], check=True)  # This first build shows what `native/` defines.

    stubs = BUILT / "rest.c"
    undefined = sorted(cuda_function_names() - functions_of(DRIVER))
    stubs.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in undefined))
    subprocess.run([*compiler, *sources, stubs, f"-Wl,-soname,{DRIVER.name}", "-o", DRIVER], check=True)
    (BUILT / "libcuda.so").unlink(missing_ok=True)
    (BUILT / "libcuda.so").symlink_to(DRIVER.name)  # Triton links against this name.
    subprocess.run([*compiler, SOURCES / "nvml.c", f"-Wl,-soname,{NVML.name}", "-o", NVML], check=True)


def is_up_to_date() -> bool:
    """Tells whether the last file that `build` writes is newer than all that it depends on."""
    inputs = [*SOURCES.iterdir(), Path(__file__), nvidia_file("nccl.h")]
    return NVML.exists() and NVML.stat().st_mtime >= max(path.stat().st_mtime for path in inputs)


def main() -> None:
    if not is_up_to_date():
        build()
    variables = {
        "LD_PRELOAD": f"{DRIVER}:{NVML}",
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
