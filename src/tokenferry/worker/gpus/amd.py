"""AMD's cards: from the amdgpu driver's files on Linux, and from the registry on Windows."""

import re
import sys
from functools import partial
from pathlib import Path
from typing import Final

from tokenferry.worker.gpus.card import Card, or_none

DEVICES: Final = Path("/sys/bus/pci/drivers/amdgpu")
#: libdrm's table of names. The kernel knows the names of server cards only.
NAMES: Final = Path("/usr/share/libdrm/amdgpu.ids")
_DISPLAY_DRIVERS: Final = (
    r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
)

if sys.platform == "win32":
    import winreg

    def cards() -> list[Card]:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_DRIVERS) as key:
            places = [winreg.EnumKey(key, index) for index in range(winreg.QueryInfoKey(key)[0])]
        return [card for place in places if (card := or_none(partial(_card, place)))]

    def _card(place: str) -> Card | None:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_DRIVERS}\{place}") as key:
            if "ven_1002" not in winreg.QueryValueEx(key, "MatchingDeviceId")[0].lower():
                return None
            size = or_none(lambda: winreg.QueryValueEx(key, "HardwareInformation.qwMemorySize")[0])
            memory = int.from_bytes(size, "little") if isinstance(size, bytes) else size
            return Card("AMD", place, winreg.QueryValueEx(key, "DriverDesc")[0], memory)

else:

    def cards() -> list[Card]:
        return list(map(_card, sorted(DEVICES.glob("*:*:*.*"))))

    def _card(device: Path) -> Card:
        def number(file: str) -> int | None:
            return or_none(partial(_number, device / file))

        return Card(
            "AMD",
            device.name,
            name=or_none(lambda: (device / "product_name").read_text().strip())
            or or_none(lambda: _listed_name(device)),
            memory=number("mem_info_vram_total"),
            memory_used=number("mem_info_vram_used"),
            load=number("gpu_busy_percent"),
        )

    def _number(file: Path) -> int:
        return int(file.read_text(), 0)

    def _listed_name(device: Path) -> str | None:
        model, revision = _number(device / "device"), _number(device / "revision")
        row = re.search(rf"(?mi)^{model:04X},\s*{revision:02X},[ \t]*(.+)", NAMES.read_text())
        return row[1] if row else None
