"""The installed service, in the VM's first boot."""

import ctypes
import json
import os
import re
import signal
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
from linuxpy.video import raw
from linuxpy.video.device import Device

from guest_tools import SHARED_DIRECTORY, copy_to_host, run_command, wait_until
from mlvcd.capture.camera import Camera
from mlvcd.capture.source import CaptureOptions
from mlvcd.capture.v4l2 import DeviceFile
from mlvcd.control.client import send_command
from mlvcd.errors import CaptureError
from mlvcd.sensors.button import EV_KEY, INPUT_EVENT
from mlvcd.units.size import Size

STORE, CARD, CONFIG = Path("/var/lib/mlvcd"), Path("/media/mlvcd"), Path("/etc/mlvcd/mlvcd.toml")
SINGLE, MULTI = "/dev/video0", "/dev/video1"
KEYBOARD, KEY_A = Path("/dev/input/by-path/platform-i8042-serio-0-event-kbd"), 30
ADJ_MAXERROR = 4
MLVCD = "/usr/local/bin/mlvcd"
SAMPLE = Path("/checkout/etc/mlvcd.toml").read_text()
ALERT = f"""exec 3<>/dev/dri/renderD128; echo 1 | tee /sys/class/leds/*capslock/brightness >/dev/null
    echo $MLVCD_TRIGGER > {STORE}/$MLVCD_ALERT"""
results = {}


def get_unit_state():
    keys = "ActiveState,Result,StatusText,NRestarts,ExecMainStatus,MainPID,WatchdogTimestampMonotonic"
    return dict(
        line.split("=", 1) for line in run_command(f"systemctl show mlvcd -p {keys}").stdout.splitlines()
    )


def has_recorded(count, excluded_pid=None):
    status = send_command("status")
    return status["frames"] - status["dropped"] >= count and status["pid"] != excluded_pid and status


def write_config(source, **settings):
    """A small size and a low frame rate, because emulation is slow."""
    text = SAMPLE.replace("/dev/video0", source)
    for key, value in {"size": "64x64", "fps": 2, "segment": 4, **settings}.items():
        text = text.replace(re.search(f"#{key} = .*", text)[0], f"{key} = {json.dumps(value)}", 1)
    CONFIG.parent.mkdir(exist_ok=True)
    CONFIG.write_text(text)


def set_control(node, name, value):
    with Device(node) as device:
        device.controls[name].value = value


class PaddingKernel(DeviceFile):
    """Requests padded rows from vivid. Rockchip's drivers pad rows by default."""

    def ioctl(self, request, argument):
        if request == raw.IOC.S_FMT:
            if argument.type == raw.BufType.VIDEO_CAPTURE_MPLANE:
                for plane in argument.fmt.pix_mp.plane_fmt:
                    plane.bytesperline = 704
            else:
                argument.fmt.pix.bytesperline = 704
        super().ioctl(request, argument)
        if request == raw.IOC.QUERYBUF and argument.type == raw.BufType.VIDEO_CAPTURE:
            results["padded_buffer_bytes"] = argument.length


def capture_every_pixel_format():
    planes = {}
    for node, layouts in (
        (SINGLE, ["yuyv", "nv12"]),
        (MULTI, ["nv12", "nv12m", "yuyv", "nv16", "nv24", "bgr24"]),
    ):
        for layout in layouts:
            for rows, kernel in (("tight", DeviceFile), ("padded", PaddingKernel)):
                camera = Camera(Path(node), CaptureOptions(Size(320, 180), pixel_format=layout), kernel)
                with closing(camera), closing(camera.stream_frames(threading.Event())) as captures:
                    y, u, v = next(captures).get_picture()
                    planes[f"{node[5:]}-{layout}-{rows}"] = np.stack([y[::2, ::2], u, v])
    np.savez(SHARED_DIRECTORY / "layouts.npz", **planes)


def start_vivid(numbers="0,1"):
    run_command(f"modprobe vivid n_devs=2 node_types=0x1,0x1 multiplanar=1,2 vid_cap_nr={numbers}")
    run_command("udevadm settle")
    for number in numbers.split(","):
        set_control(f"/dev/video{number}", "osd_text_mode", 2)  # none


def press_button():
    with KEYBOARD.open("wb", buffering=0) as keyboard:
        for value in (1, 0):
            keyboard.write(INPUT_EVENT.pack(0, 0, EV_KEY, KEY_A, value) + INPUT_EVENT.pack(0, 0, 0, 0, 0))


def send_gps_fix():
    Path("/dev/ttyS2").write_bytes(b"$GPRMC,123519,A,4807.038,N,01131.000,E,022.4,084.4,230394,003.1,W*6A\n")
    return send_command("status")["gps"].get("latitude")


def wait_for_fault(cause):
    return wait_until(lambda: cause in (text := send_command("status")["fault"] or "") and text)


def wait_for_recording():
    frames = wait_until(lambda: (status := send_command("status"))["state"] == "recording" and status)[
        "frames"
    ]
    return wait_until(lambda: (status := send_command("status"))["frames"] > frames + 2 and status)


def install_service():
    """Without a camera, whose driver is not even loaded."""
    Path("/run/systemd/system/mlvcd.service.d").mkdir(parents=True)
    Path("/run/systemd/system/mlvcd.service.d/sooner.conf").write_text("[Service]\nWatchdogSec=15\n")
    write_config(
        MULTI, name="front", format="nv12m", device="/dev/ttyS1", button=str(KEYBOARD), command=ALERT
    )
    run_command("/checkout/scripts/install-service")
    results["started"] = get_unit_state()
    results["security"] = run_command("systemd-analyze security mlvcd").stdout.splitlines()[-1]


def record_with_every_device():
    run_command("modprobe vgem")  # a DRM device, as the NPU is
    start_vivid()
    wait_until(lambda: has_recorded(3))
    results["idr"] = json.loads(run_command(f"{MLVCD} idr --json").stdout)
    results["latitude"] = wait_until(send_gps_fix)
    press_button()
    results["alert"] = wait_until(lambda: (STORE / "event").exists() and (STORE / "event").read_text())
    results["led"] = next(Path("/sys/class/leds").glob("*capslock/brightness")).read_text()
    try:
        Camera(Path(MULTI), CaptureOptions())
    except CaptureError as error:
        results["busy"] = str(error)
    results["doctor"] = json.loads(run_command(f"{MLVCD} doctor --json").stdout)
    results["stranger"] = run_command(f"{MLVCD} status", check=False, user="nobody", group="nogroup").stderr
    timex = (ctypes.c_long * 32)(ADJ_MAXERROR)  # as an NTP client does
    assert ctypes.CDLL(None).adjtimex(timex) >= 0
    results["status"] = wait_until(lambda: has_recorded(12))
    results["uid"] = Path(f"/proc/{results['status']['pid']}").stat().st_uid
    results["service_python"] = str(Path(f"/proc/{results['status']['pid']}/exe").resolve())
    results["system_python"] = run_command("/usr/bin/python3 --version").stdout
    results["running"] = get_unit_state()
    results["world_readable"] = run_command(f"find {STORE} /var/lib/mlvcd-key -perm /o=rwx").stdout
    write_config(SINGLE, name="rear", format="yuyv", rotation=180)
    run_command("systemctl reload mlvcd")
    results["reloaded"] = wait_for_recording()


def disconnect_camera():
    set_control(SINGLE, "percentage_of_dropped_buffers", 100)
    results["camera_faults"] = [wait_for_fault("received no picture")]
    set_control(SINGLE, "percentage_of_dropped_buffers", 0)
    wait_for_recording()
    Path("/sys/bus/platform/drivers/vivid/unbind").write_text("vivid.0")
    results["camera_faults"].append(wait_for_fault("no camera"))
    run_command("modprobe -r vivid")
    start_vivid("7,8")
    results["after_unplugging"] = wait_for_recording()
    run_command("systemctl stop mlvcd")
    results["stopped"] = get_unit_state()
    results["status_when_stopped"] = run_command(f"{MLVCD} status", check=False).stderr


def remove_card():
    def set_card_binding(action):
        Path("/sys/bus/pci/drivers/virtio-pci", action).write_text(slot)
        wait_until(lambda: CARD.is_mount() == (action == "bind"))

    slot = Path("/sys/block/vde/device").resolve().parent.name
    set_card_binding("unbind")
    set_card_binding("bind")
    run_command(f"{MLVCD} init {CARD}")
    write_config("/dev/video7", name="cam\u00e9ra")
    CONFIG.write_text(CONFIG.read_text().replace(f'"{STORE}"', f'"{CARD}"'))
    run_command("systemctl start mlvcd.socket")
    results["before_activation"] = get_unit_state()
    wait_until(lambda: has_recorded(3))
    send_command("lock", label="a:b*c?")
    set_card_binding("unbind")
    wait_for_fault("is not a store")
    results["beneath_the_card"] = list(map(str, CARD.glob("*")))
    set_card_binding("bind")
    pid = wait_for_recording()["pid"]
    os.kill(pid, signal.SIGSTOP)  # a hang
    wait_until(lambda: get_unit_state()["MainPID"] not in (str(pid), "0"))
    wait_until(lambda: has_recorded(3, excluded_pid=pid))
    results["after_hang"] = get_unit_state()
    run_command("systemctl stop mlvcd")
    results["card_mode"] = CARD.stat().st_mode
    copy_to_host(CARD, "card")


def run_scenario():
    install_service()
    record_with_every_device()
    disconnect_camera()
    remove_card()
    STORE.chmod(0o550)
    write_config("/dev/video7")
    results["doctor_when_stopped"] = json.loads(run_command(f"{MLVCD} doctor --json", check=False).stdout)
    write_config(SINGLE, q=99)
    run_command("systemctl start mlvcd", check=False)
    results["misconfigured"] = get_unit_state()
    run_command("systemctl disable --now mlvcd")
    run_command("modprobe -r vivid")
    start_vivid()
    capture_every_pixel_format()


def main():
    try:
        run_scenario()
        results["finished"] = True
    finally:
        run_command("journalctl --sync")
        lines = run_command("journalctl -u mlvcd -o json").stdout.splitlines()
        results["journal"] = [json.loads(line) for line in lines]
        (SHARED_DIRECTORY / "results.json").write_text(json.dumps(results))
        (SHARED_DIRECTORY / "system.log").write_text(run_command("journalctl -n 30 -p warning").stdout)
        copy_to_host(STORE, "store")
