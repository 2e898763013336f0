"""Units of measure in English and Chinese, reduced to a base and a factor."""

import re
from fractions import Fraction
from typing import NamedTuple

from rlft.rewards.answers.notation import MONTHS, rewriter

# For each base: the factor, then the names. Plurals are found by rule.
_TABLE = {
    "m": "1 m meter metre 米; 1e3 km kilometer kilometre 千米 公里; .1 dm 分米; .01 cm centimeter centimetre 厘米; "
    "1e-3 mm millimeter millimetre 毫米; 1e-6 μm; 1e-9 nm nanometer 纳米; .0254 in inch; .3048 ft foot feet; "
    ".9144 yd yard; 1609.344 mi mile",
    "g": "1 g gram 克; 1e3 kg kilogram 千克 公斤; 1e-3 mg milligram 毫克; 1e6 tonne 吨; 453.59237 lb pound; "
    "28.349523125 oz ounce",
    "s": "1 s sec second 秒 秒钟; 1e-3 ms millisecond 毫秒; 60 min minute 分钟; 3600 h hr hour 小时 个小时 时; "
    "86400 day 天; 604800 week 周",
    "month": "1 month 个月; 12 yr year",
    "m^3": "1e-3 L l liter litre 升; 1e-6 mL ml cc milliliter millilitre 毫升",
    "m/s": "5/18 kph; .44704 mph",
    "$": "1 $ USD dollar 美元; .01 cent ¢",
    "€": "1 € EUR euro 欧元",
    "£": "1 £ GBP",
    "¥": "1 ¥ RMB yuan 元 块 块钱",
    "₹": "1 ₹ rupee",
    "%": "1 % percent",
    "°": "1 ° deg degree 度",
    "°C": "1 °C celsius 摄氏度",
    "°F": "1 °F fahrenheit",
    "K": "1 K kelvin",
    "N": "1 N newton 牛; 1e3 kN",
    "J": "1 J joule 焦 焦耳; 1e3 kJ; 1e6 MJ; 3.6e6 kWh",
    "W": "1 W watt 瓦; 1e3 kW; 1e6 MW; 1e-3 mW",
    "V": "1 V volt 伏; 1e3 kV; 1e-3 mV",
    "A": "1 A amp ampere 安; 1e-3 mA",
    "C": "1 C coulomb",
    "Ω": "1 Ω \\Omega ohm 欧; 1e3 kΩ",
    "Pa": "1 Pa pascal 帕; 1e3 kPa; 1e6 MPa; 101325 atm",
    "Hz": "1 Hz hertz; 1e3 kHz; 1e6 MHz; 1e9 GHz",
    "eV": "1 eV; 1e3 keV; 1e6 MeV",
    "mol": "1 mol mole 摩尔; 1e-3 mmol",
    "byte": "1 byte; 1e3 kB KB; 1e6 MB; 1e9 GB; 1e12 TB",
}
_KNOWN = {
    name: (base, Fraction(factor))
    for base, entries in _TABLE.items()
    for factor, *names in map(str.split, entries.split(";"))
    for name in names
}
_as_symbols = rewriter(
    (r"(?i)(?:°|degrees?) ?c(?:elsius)?\b", "°C"),
    (r"(?i)(?:°|degrees?) ?f(?:ahrenheit)?\b", "°F"),
    (r"(?i)(?:square |sq\.? |平方)([^\W\d]+)", r"\1^2"),
    (r"(?i)(?:cubic |立方)([^\W\d]+)", r"\1^3"),
    (r" ?\^ ?\{?(-?\d)\}?", r"^\1"),
    (r" ?/ ?| per | an? (?=hour|second|minute)|每", "/"),
    (r"\\cdot|\*", " "),
)
_FACTOR = re.compile(r" *(/?)([^\s/^]+)(?:\^(-?\d))?")
# What was counted, as in "12 apples". Short or capitalised words may be algebra or names, and these change the value.
_NOUN = re.compile(r"[a-z][a-z'-]{2,}|st|nd|rd|th|[\u4e00-\u9fff]+")
_NO_NOUN = re.compile(
    r"sqrt|sin|cos|tan|log|exp|squared|cubed|factorial|half|halves|(?:third|fourth|fifth|tenth|hundredth)s?|plus|minus"
    rf"|reversed|negated|doubled|halved|的.*|{MONTHS}"
)


class Unit(NamedTuple):
    factor: Fraction
    powers: frozenset[tuple[str, int]]  # of each base or noun
    is_known: bool


def read_unit(text: str) -> Unit | None:
    """None if the words are neither a unit nor something that is counted."""
    factor, is_known, powers = Fraction(1), True, dict[str, int]()
    for slash, name, exponent in _FACTOR.findall(_as_symbols(text)):
        power = int(exponent or 1) * (-1 if slash else 1)
        spellings = [name, name.lower(), name.lower().removesuffix("s"), name.lower().removesuffix("es")]
        known = next((_KNOWN[each] for each in spellings[: 4 if len(name) > 2 else 1] if each in _KNOWN), None)
        if not known and (not _NOUN.fullmatch(name) or _NO_NOUN.fullmatch(name)):
            return None
        bases, size = known or (re.sub(r"(?:ie|e|y)?s?$", "", name), Fraction(1))
        factor, is_known = factor * size**power, is_known and bool(known)
        for below, base, times in _FACTOR.findall(bases):
            powers[base] = powers.get(base, 0) + power * int(times or 1) * (-1 if below else 1)
    return Unit(factor, frozenset(powers.items()), is_known)
