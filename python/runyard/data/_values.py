"""SQL that turns text into values, and says where that would change one.

DuckDB's readers and casts round 0.4 to an integer, cut the time off a date and drop a time zone.
So cells are read as text, and are converted here.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ._sql import identifier, literal

SIGNED = ("tinyint", "smallint", "integer", "bigint", "hugeint")
INTEGERS = (*SIGNED, *(f"u{name}" for name in SIGNED))
FLOATS = ("float", "double")
# The types that are tried in turn for a column of one of them. Text comes last.
NUMBERS = ("BIGINT", "HUGEINT", "DOUBLE")
TIMES = ("DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE", "TIMESTAMP_NS", "TIME")
FAMILIES = (TIMES, NUMBERS, ("BOOLEAN",))
# Of a second.
DIGITS = {"timestamp_s": 0, "timestamp_ms": 3, "timestamp_ns": 9, "timestamptz_ns": 9}
DAY = r"\d{4}[-/ ]\d\d?[-/ ]\d\d?"
ZONE = r" ?(Z|UTC|[-+]\d\d(:?\d\d)?|\w+/[\w/]+)"


class Conversion(NamedTuple):
    value: str
    # True if the value says all that the text did. For null text it is true, and never null.
    fits: str = "true"

    def named(self, column: str) -> Conversion:
        """Where that column has the value, which DuckDB would else compute at each use."""
        return (
            self
            if self.fits == "true"
            else Conversion(column, self.fits.replace(self.value, column))
        )


class Reading(NamedTuple):
    """How a column is converted. A type that the caller chose lets 007 be 7, and 3.0 be 3."""

    is_chosen: bool
    # DuckDB's, such as dateformat.
    options: Mapping[str, Any]
    # Types that the reader is trusted with.
    native: tuple[str, ...] = ("varchar",)

    def as_text(self, kind: Any) -> str:
        """The type in which a reader gives the text for that one."""
        if kind.id == "struct":
            fields = (f"{identifier(name)} {self.as_text(part)}" for name, part in kind.children)
            return f"STRUCT({', '.join(fields)})"
        if kind.id in ("list", "array"):
            return f"{self.as_text(kind.children[0][1])}[]"
        if kind.id == "map":
            return f"MAP(VARCHAR, {self.as_text(kind.children[1][1])})"
        return str(kind) if kind.id in self.native else "VARCHAR"

    def convert(self, text: str, kind: Any, depth: int = 0) -> Conversion:
        """`text` has the type that `as_text` gives."""
        may_be_rounded = not self.is_chosen and "DOUBLE" in str(kind)
        if self.as_text(kind) == str(kind) and not may_be_rounded:
            return Conversion(text)
        if kind.id == "double" and kind.id in self.native:  # Only its text can vouch for a larger.
            return Conversion(text, f"coalesce(abs({text}) < 9e15, true)")
        if kind.id == "struct":
            parts = {
                name: self.convert(f"struct_extract({text}, {literal(name)})", part, depth)
                for name, part in kind.children
            }
            fields = ", ".join(f"{identifier(name)} := {it.value}" for name, it in parts.items())
            value = f"case when {text} is not null then struct_pack({fields}) end"
            return Conversion(value, " and ".join(it.fits for it in parts.values()))
        if kind.id in ("list", "array", "map"):
            is_map, item = kind.id == "map", f"__item{depth}__"
            items = f"map_values({text})" if is_map else text
            each = self.convert(item, kind.children[is_map][1], depth + 1)
            value = f"list_transform({items}, lambda {item}: {each.value})"
            value = f"map(map_keys({text}), {value})" if is_map else value
            misfits = f"list_filter({items}, lambda {item}: not ({each.fits}))"
            return Conversion(f"{value}::{kind}", f"coalesce(len({misfits}), 0) = 0")
        return self.scalar(text, kind)

    def scalar(self, text: str, kind: Any) -> Conversion:
        if kind.id == "varchar":
            return Conversion(f"{text}::{kind}")
        if kind.id in (*INTEGERS, *FLOATS, "decimal"):
            if thousands := self.options.get("thousands"):
                text = f"replace({text}, {literal(thousands)}, '')"
            if self.options.get("decimal_separator") == ",":
                text = f"translate({text}, ',.', '.,')"
        value = f"try_cast({text} as {kind})"
        option = "timestamp" if kind.id.startswith("timestamp") else kind.id
        if form := self.options.get(f"{option}format"):
            value, quick, full = f"try_strptime({text}, {literal(form)})::{kind}", "false", "true"
        else:
            quick, full = self._tests(text, value, kind)
        cases = f"when {text} is null or {quick} then true when {value} is null then false"
        return Conversion(value, f"case {cases} else coalesce({full}, false) end")

    def _tests(self, text: str, value: str, kind: Any) -> tuple[str, str]:
        """One that is quick and passes the usual values, and one for the rest."""

        def matches(pattern: str) -> str:
            return f"regexp_full_match(trim({text}), {literal(pattern)})"

        if kind.id in (*INTEGERS, "decimal"):
            scale = dict(kind.children)["scale"] if kind.id == "decimal" else 0
            plain = matches(rf"[-+]?\d*(\.\d{{0,{scale}}}0*)?")
            same = f"{text} ilike '%e%' and try_cast({text} as double) = {value}::double"
            full = f"{plain} or {same}" if self.is_chosen else f"{value}::varchar = trim({text})"
            return f"{value}::varchar = {text}", full
        if kind.id in FLOATS:
            finite = f"(isfinite({value}) or {text} ilike '%n%')"
            if self.is_chosen:
                return f"isfinite({value})", finite
            # In the order of text, which leaves out 007 and +1.
            ranges = (("1", ":"), ("0.", "0/"), ("-1", "-:"), ("-0.", "-0/"))
            starts = " or ".join(f"{text} between '{low}' and '{high}'" for low, high in ranges)
            usual = f"({starts}) and not contains({text}, '_')"
            number = matches(r"-?(0|[1-9]\d*)?(\.\d*)?([eE][-+]?\d+)?|(?i)[-+]?(nan|inf|infinity)")
            whole = matches(r"-?\d{16,}")
            exact = f"(not {whole} or try_cast({value} as hugeint)::varchar = trim({text}))"
            return f"abs({value}) < 9e15 and {usual}", f"{number} and {finite} and {exact}"
        if kind.id == "boolean" and not self.is_chosen:
            return f"{text} in ('true', 'false')", matches("(?i)true|false")
        digits = DIGITS.get(kind.id, 6)
        clock = rf"\d\d?:\d\d(:\d\d(\.\d{{0,{digits}}}0*)?)?"
        if kind.id == "date":
            midnight = r"([T ]00:00(:00(\.0*)?)?Z?)?" * self.is_chosen
            quick = f"strlen({text}) = 10 and {value} >= '1000-01-01'"
            return quick, matches(f"{DAY}{midnight}|-?infinity")
        if kind.id == "time":
            return "false", matches(clock)
        if kind.id.startswith("timestamp"):
            quick = "false"
            if "zone" in kind.id or "tz" in kind.id:
                rest = f"([T ]{clock}({ZONE})?)?" if self.is_chosen else f"[T ]{clock}{ZONE}"
            else:
                rest = f"([T ]{clock}{'(Z|[+]00(:?00)?)?' * self.is_chosen})?"
                quick = f"strlen({text}) = 19 and instr({text}, ':') = 14 and {value} is not null"
                quick += f" and {text}[17] = ':'"
            return quick, matches(f"{DAY}{rest}|-?infinity")
        return "false", "true"
