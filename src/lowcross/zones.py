"""Time zones by name. Their rules come from the package tzdata, so that every machine has the same ones."""

import re
from datetime import timedelta, timezone, tzinfo
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

_OFFSET = r"(?i)(?:utc|gmt)? ?([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?"


@cache
def _names() -> dict[str, str]:
    """Every IANA name, by its lower case."""
    return {name.lower(): name for name in (files("tzdata") / "zones").read_text("utf-8").split()}


def zone_name(written: str) -> str | None:
    """The usual spelling of an IANA name or an offset, such as Asia/Tokyo or +08:00, if it is one."""
    if offset := re.fullmatch(_OFFSET, written):
        return f"{offset[1]}{int(offset[2]):02d}:{offset[3] or '00'}"
    return "UTC" if written.upper() in ("UTC", "Z") else _names().get(written.lower())


def zone_rules(name: str) -> tzinfo:
    """The zone with a name that `zone_name` gave."""
    if name[0] in "+-":
        return timezone(timedelta(hours=int(name[:3]), minutes=int(name[0] + name[4:])))
    with (files("tzdata") / "zoneinfo" / name).open("rb") as file:
        return ZoneInfo.from_file(file, name)
