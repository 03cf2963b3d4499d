"""Runs the tests of this folder on an RDMA device: this host's own, or else a guest's Soft-RoCE.

The guest is Debian's kernel under qemu. It has no network, and sees this host's files read-only.
Its kernel is downloaded with apt, but not installed. The arguments are passed on to pytest.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = Path(sys.prefix) / "rdma-guest"
TIME_LIMIT = 1200

QEMU = "qemu-system-x86_64"
# Soft-RoCE asks for crc32 by name, and so does not list it as a module that it needs.
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "veth", "sch_netem", "crc32_generic", "rdma_rxe"]

INIT = """\
#!/busybox sh
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=524288 root /root
exec /busybox chroot /root /bin/bash {setup} {command}
"""


def main(arguments):
    plugins = ["-p", "pytest_timeout", "-p", "no:cacheprovider"]
    options = [f"--confcutdir={HERE}", "-o", "addopts=--import-mode=importlib", "-m", "rdma", "-q"]
    quiet = ["-W", "ignore:Unknown config option"]
    command = [sys.executable, "-m", "pytest", *plugins, *options, *quiet, str(HERE), *arguments]
    command = ["env", f"--chdir={ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *command]
    if any(Path("/sys/class/infiniband").glob("*")):
        return subprocess.call(command)
    if not (shutil.which(QEMU) and shutil.which("apt-get") and os.uname().machine == "x86_64"):
        return (
            "This host has no RDMA device. To test on a guest's takes Debian on x86-64, and: "
            "apt-get install qemu-system-x86 ibverbs-providers iproute2"
        )
    # The guest is slow to compile Python, and could not keep the result.
    packages = [ROOT / each for each in ("nexus_trio", "transports", "collectives", "elastic")]
    subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
    subprocess.run([*command, "--collect-only"], check=True, stdout=subprocess.DEVNULL)
    if not CACHE.exists():
        download()
    with tempfile.TemporaryDirectory() as folder:
        return boot(pack_initramfs(Path(folder), command))


def download():
    needs = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    kernel = re.findall(r"Depends: (linux-\S+)", needs)
    with tempfile.TemporaryDirectory(dir=CACHE.parent) as folder:
        subprocess.run(
            ["apt-get", "-q", "download", "busybox-static", *kernel], cwd=folder, check=True
        )
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, f"{folder}/files"], check=True)
        Path(folder, "files").rename(CACHE)


def load_order(names, loaded):
    """Each module's contents, after those of the modules that it needs. Some may be built in."""
    for name in names:
        pattern = re.sub("[-_]", "[-_]", name) + ".ko*"
        if name not in loaded and (path := next(CACHE.rglob(pattern), None)):
            loaded.add(name)
            contents = (lzma.open if path.suffix == ".xz" else open)(path, "rb")
            with contents:
                module = contents.read()
            needs = re.search(rb"\0depends=([^\0]*)", module)[1].decode().replace("-", "_")
            yield from load_order(filter(None, needs.split(",")), loaded)
            yield module


def pack_initramfs(folder, command):
    for name in ("files/root", "files/modules"):
        (folder / name).mkdir(parents=True)
    files = folder / "files"
    busybox = shutil.copy(next(CACHE.rglob("bin/busybox")), files)
    for number, module in enumerate(load_order(MODULES, set())):
        (files / f"modules/{number:02}.ko").write_bytes(module)
    setup = shlex.quote(str(HERE / "guest.sh"))
    (files / "init").write_text(INIT.format(setup=setup, command=shlex.join(command)))
    (files / "init").chmod(0o755)
    names = "\n".join(str(each.relative_to(files)) for each in sorted(files.rglob("*")))
    archive = subprocess.check_output(
        [busybox, "cpio", "-oH", "newc"], input=names.encode(), cwd=files
    )
    (folder / "initramfs").write_bytes(archive)
    return folder / "initramfs"


def boot(initramfs):
    """Return the exit code of the tests. The processor is emulated, so that it runs anywhere."""
    machine = f"-accel tcg -cpu Nehalem -smp {min(2, os.cpu_count())} -m 2G -nodefaults -no-reboot"
    command = [
        *("timeout", str(TIME_LIMIT), QEMU, *machine.split(), "-display", "none"),
        *("-serial", "stdio", "-kernel", next(CACHE.rglob("vmlinuz*")), "-initrd", initramfs),
        *("-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off cryptomgr.notests"),
        *("-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"),
    ]
    outcome = "The guest ended before the tests did."
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, errors="replace", **pipes) as guest:
        for line in guest.stdout:
            print(line, end="", flush=True)
            if match := re.match(r"The tests have exited with (\d+)", line):
                outcome = int(match[1])
    return outcome


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
