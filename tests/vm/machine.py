"""Builds and boots a Debian machine with a real kernel and systemd, under QEMU's emulation."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

from support.common import wait_until
from support.installer import create_board_environment, create_python_mirror, install_package

VM_DIRECTORY = Path(__file__).parent
ROOT = VM_DIRECTORY.parent.parent
TOOLS = [
    "cpio",
    "depmod",
    "mke2fs",
    "mkfs.exfat",
    "mkfs.vfat",
    "mmdebstrap",
    "modprobe",
    "qemu-system-x86_64",
    "unshare",
]
PACKAGES = "systemd,udev,kmod,mount,python3,libstdc++6,busybox-static,linux-image-amd64"
BOOT_MODULES = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "9pnet_virtio", "9p"]
# /dev/vdb and so on. The last is the one that the udev rule mounts.
CARDS = {
    "ext4": "mke2fs -q -t ext4",
    "vfat": "mkfs.vfat -F 32",
    "exfat": "mkfs.exfat",
    "card": "mkfs.vfat -n MLVCD",
}
# These units need maintainer scripts, or only slow the boot.
MASKED = [
    "systemd-binfmt",
    "systemd-firstboot",
    "systemd-hwdb-update",
    "ldconfig",
    "systemd-journal-catalog-update",
]

INIT = """#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in {modules}; do /busybox insmod /$module; done
until [ -e /dev/vda ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 /dev/vda /new
/busybox mount -t 9p -o trans=virtio,msize=262144 share /new/share
exec /busybox switch_root /new /lib/systemd/systemd
"""

SCENARIO_UNIT = """[Unit]
After=basic.target
Wants=basic.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStart=/opt/mlvcd/bin/python /share/guest.py
StandardOutput=append:/share/guest.log
"""


def run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def write_file(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def unpack_debian(root):
    """Without a chroot, so what the packages' scripts would do is done here."""
    packages = ["--include=?essential", f"--include={PACKAGES}"]
    run_command("mmdebstrap", "--quiet", "--variant=extract", *packages, "bookworm", root)
    for name in ("bin", "sbin", "lib", "lib64"):
        if not (root / name).is_symlink():
            run_command("cp", "-aln", root / name, root / "usr")
            shutil.rmtree(root / name)
            (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    with (root / "etc/group").open("a") as groups:
        groups.write("input:x:901:\nrender:x:902:\n")
    write_file(root / "etc/machine-id", "1" * 32 + "\n")
    for unit in MASKED:
        (root / f"etc/systemd/system/{unit}.service").symlink_to("/dev/null")
    write_file(root / "etc/systemd/system/scenario.service", SCENARIO_UNIT)
    (root / "share").mkdir()


def install_mlvcd(root, wheel):
    """The step of scripts/install that needs a network. The guest runs the last step."""
    environment = create_board_environment(root.with_name("home")) | create_python_mirror(root.parent)
    result = install_package(root / "opt", wheel, environment)
    assert result.returncode == 0, result.stderr
    for name in ("etc", "scripts", "systemd"):
        shutil.copytree(ROOT / name, root / "checkout" / name)


def build_initramfs(root, version, directory):
    run_command("depmod", "-b", root, version)
    lines = run_command(
        "modprobe", "-d", root, "-S", version, "--show-depends", "-a", *BOOT_MODULES, text=True
    )
    modules = dict.fromkeys(Path(line.split()[1]) for line in lines.splitlines() if line.startswith("insmod"))
    for name in ("dev", "new"):
        (directory / name).mkdir(parents=True)
    for path in (*modules, root / "bin/busybox"):
        shutil.copy(path, directory)
    write_file(directory / "init", INIT.format(modules=" ".join(path.name for path in modules)), 0o755)
    names = "\n".join(path.name for path in directory.iterdir()).encode()
    return run_command("cpio", "--quiet", "-o", "-H", "newc", input=names, cwd=directory)


def build_vm(directory, wheel):
    root, share = directory / "root", directory / "share"
    unpack_debian(root)
    install_mlvcd(root, wheel)
    (kernel,) = root.glob("boot/vmlinuz-*")
    (directory / "initrd").write_bytes(
        build_initramfs(root, kernel.name.removeprefix("vmlinuz-"), directory / "initramfs")
    )
    shutil.move(kernel, directory / "vmlinuz")
    run_command("mke2fs", "-q", "-t", "ext4", "-d", root, directory / "root.img", "2G")
    shutil.rmtree(root)
    for name, command in CARDS.items():
        with (directory / f"{name}.img").open("wb") as image:
            image.truncate(100 << 20)
        run_command(*command.split(), image.name)
    for name, other in ("a.out", "b.in"), ("b.out", "a.in"):  # a null-modem cable
        os.mkfifo(directory / name)
        (directory / other).symlink_to(name)
    share.mkdir()
    for script in VM_DIRECTORY.glob("guest*.py"):
        shutil.copy(script, share)


def start_qemu(directory):
    share = directory / "share"
    disks = (f"-drive file={name}.img,format=raw,if=virtio" for name in ("root", *CARDS))
    options = f"""-accel tcg -cpu Nehalem -smp 2 -m 1536 -nic none -display none -no-reboot
        -serial file:share/console.log -serial pipe:a -serial pipe:b -kernel vmlinuz -initrd initrd
        -virtfs local,path={share.name},mount_tag=share,security_model=none {" ".join(disks)}"""
    kernel = "console=ttyS0 quiet panic=-1 mitigations=off systemd.unit=scenario.service"
    return subprocess.Popen(["qemu-system-x86_64", *options.split(), "-append", kernel], cwd=directory)


def kill_while_recording(qemu, share, rng):
    """Returns the guest's last report, which it wrote a moment before."""
    progress, reports = share / "progress.json", rng.randrange(5, 25)
    while reports:
        wait_until(lambda: qemu.poll() is not None or progress.exists(), 900)
        if qemu.poll() is not None:
            return None
        report = json.loads(progress.read_text())
        progress.unlink()
        reports -= 1
    qemu.kill()
    return report


def boot_vm(directory, wheel, kills):
    """Boot a new machine, kill it `kills` times and boot it again. Returns the shared directory."""
    build_vm(directory, wheel)
    share, rng = directory / "share", random.Random(0)
    try:
        for number in range(kills + 1):
            (share / "progress.json").unlink(missing_ok=True)
            (share / "boot.json").write_text(json.dumps({"number": number, "last": number == kills}))
            with start_qemu(directory) as qemu:
                try:
                    if not (report := kill_while_recording(qemu, share, rng)):
                        break
                finally:
                    qemu.kill()
            (share / f"killed-{number + 1}.json").write_text(json.dumps(report))
    finally:
        for image in directory.glob("*.img"):
            image.unlink()
    return share
