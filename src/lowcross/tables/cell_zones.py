"""Reads the zone that follows a written time, such as +0100 CET, [Europe/Paris] or PDT."""

import re

from lowcross.errors import InputError
from lowcross.tables import offsets
from lowcross.zones import zone_name

_ABBREVIATIONS = {
    name: zone
    for zone, names in {
        "UTC": "UT GMT WET",
        "+01:00": "BST CET MET MEZ WAT WEST",
        "+02:00": "CAT CEST EET MEST MESZ SAST",
        "+03:00": "EAT EEST IDT MSK TRT",
        "+05:00": "PKT",
        "+07:00": "ICT WIB",
        "+08:00": "AWST HKT MYT PHT SGT WITA",
        "+09:00": "JST KST WIT",
        "+09:30": "ACST",
        "+10:00": "AEST",
        "+10:30": "ACDT",
        "+11:00": "AEDT",
        "+12:00": "NZST",
        "+13:00": "NZDT",
        "-03:00": "ADT ART BRT",
        "-04:00": "EDT",
        "-05:00": "CDT EST",
        "-06:00": "MDT",
        "-07:00": "MST PDT",
        "-08:00": "AKDT PST",
        "-09:00": "AKST",
        "-10:00": "HST",
        "America/Chicago": "CT",
        "America/Denver": "MT",
        "America/Los_Angeles": "PT",
        "America/New_York": "ET",
    }.items()
    for name in names.split()
}
# What these mean depends on the country. Each meaning is an offset in minutes, with a zone that has it.
_AMBIGUOUS = {
    "CST": {-360: "America/Chicago", 480: "Asia/Shanghai"},
    "IST": {330: "Asia/Kolkata", 60: "Europe/Dublin", 120: "Asia/Jerusalem"},
    "AST": {-240: "America/Halifax", 180: "Asia/Riyadh"},
}
_PRESENT = -2  # A zone's last two offsets are those of its winters and its summers.


def cell_zone(written: str, model_zone: str) -> str | None:
    """The zone that the text names, or None if it names none. An offset wins over a name after it."""
    first = re.split(r"[\[\]()!]+", written.replace("\u2212", "-").strip(" []()!"))[0].strip()
    if offset := re.fullmatch(r"(?i)((?:utc|gmt)? ?[+-][\d:]+)(?: ([a-z_/]+|[+-]\d+))?", first):
        return zone_name(offset[1])
    name = first.upper()
    if name not in _AMBIGUOUS:
        return _ABBREVIATIONS.get(name) or zone_name(name)
    meanings = _AMBIGUOUS[name]
    for minutes in meanings.keys() & offsets.to_wall(model_zone).amounts[_PRESENT:].tolist():
        return zone_name(f"{int(minutes / 60):+d}:{minutes % 60:02d}")
    raise InputError(
        f"some times end in {name}, which stands for several zones."
        f" Say which with --timezone, such as {' or '.join(meanings.values())}, or write their offsets."
    )
