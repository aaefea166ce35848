"""The words and marks by which exports set their totals, footers and rules apart. The patterns are RE2's."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WORD = (
    "(?:(?:grand|sub|overall|report|page|sous)[- ]?totals?|tota(?:l|ls|le|li|les|ux|al|lt|l g[ée]n[ée]ral)"
    "|sum|summary|(?:grand )?average|(?:zwischen|gesamt)?summe|(?:teil|gesamt)?ergebnis|(?:ins)?gesamt"
    "|somme|suma|soma|summa|subtotaa?le?|eindtotaal|i alt|yhteensä|razem|łącznie|celkem|összesen"
    "|(?:genel |ara )?toplam|jumlah|tổng(?: cộng)?|(?:общий |промежуточный )?итого?|всего|разом|σύνολο"
    "|(?:ال)?(?:مجموع|إجمالي)|कुल|รวม|[合总總総小共][计計]|汇总|總和|总和|集計|합계|총계|소계)"
)
_OF = r"(?: ?[:\x{ff1a}(]| [-\x{2013}\x{2014}] | (?:for|of|all|pour|für|de|по) )"  # as in "Total: Search"
_ROWS = "rows?|records?|results?|zeilen?|lignes?|filas?|linhas?|righe|rijen|строк[аи]?|行"
_NOTE = (
    rf"(?:\(?\d[\d,.]* ?(?:{_ROWS})|©|# |page \d|(?:source|notes?|time|applied filters):"
    "|(?:report |data )?(?:generated|exported|downloaded|printed)[ :]|copyright|confidential"
    "|end of (?:report|file|data)|completion time|elapsed|query executed)"
)
_RULE = "[-=_*+─┼:]*[-=_*─]{3}[-=_*+─┼: ]*"

TOTAL = rf"(?is)^[*=#\s-]*(?:{_WORD}(?:{_OF}.*)?|.* {_WORD}:?|.*[合总總小][计計])[*=\s-]*$|^\s*{_RULE}$"
NOTE = rf"(?i)^\s*{_NOTE}"
# What the lines of a file must hold for any cell to match those two.
_HINT = rf'(?im){_WORD}(?:{_OF}|[*= -]*(?:["\r\t,;|]|$))|^[ ",;|\t]*(?:{_NOTE}|{_RULE})'


def matches(text: str, *patterns: str) -> bool:
    """Whether any of the patterns is in the text."""
    return any(pc.match_substring_regex(pa.scalar(text), pattern).as_py() for pattern in patterns)


def hinted(lines: bytes) -> bool:
    """Whether some lines of a file may hold a total, a note or a rule."""
    codes = np.frombuffer(lines, np.uint8)
    # Each such word has a letter and then one after f, which numbers, times and hexadecimal ids do not.
    lower = codes | 32
    has_words = lower.max(initial=0) > ord("f") and ((lower[:-1] >= ord("a")) & (lower[1:] > ord("f"))).any()
    has_marks = any(mark in lines for mark in b"#=_*")
    has_marks = has_marks or (b"-" in lines and ((codes[:-1] == ord("-")) & (codes[1:] == ord("-"))).any())
    return bool(has_words or has_marks) and matches(lines.decode(errors="replace"), _HINT)
