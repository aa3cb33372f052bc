"""PostgreSQL's column types: for each, SQL literals and the values that the lake must hold for them."""

import math
import struct
from datetime import UTC, date, datetime, time
from decimal import Decimal

SETUP = """
    create type mood as enum ('sad', 'größer');
    create type pair as (a int, b text);
    create domain price as numeric(8, 2);
    create domain dear_price as price check (value > 10)
"""


def same(*values):
    return [(f"'{value}'", value) for value in values]


def decimals(*texts):
    return [(f"'{text}'", Decimal(text)) for text in texts]


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


NINES = "9" * 38
SPECIAL_FLOATS = same(math.inf, -math.inf, math.nan, -0.0)
INFINITE = [("'infinity'", None), ("'-infinity'", None)]

TYPES = {
    "boolean": same(True, False),
    "smallint": same(-(2**15), 2**15 - 1),
    "integer": same(-(2**31), 0, 2**31 - 1),
    "bigint": same(-(2**63), 2**63 - 1),
    "oid": same(0, 2**32 - 1),
    "real": [(f"'{x}'", float32(x)) for x in (-3.4028234e38, 1.4e-45, 1.2345678)] + SPECIAL_FLOATS,
    "double precision": same(-1.7976931348623157e308, 5e-324, 0.1 + 0.2) + SPECIAL_FLOATS,
    "numeric(12, 2)": [*decimals("-9999999999.99", "0.00", "0.01", "100000000.00", "12.50"), ("'NaN'", None)],
    "numeric(38, 0)": decimals(f"-{NINES}", NINES, "1" + "0" * 37),
    "numeric(38, 38)": decimals(f"-0.{NINES}", f"0.{'0' * 37}1"),
    "numeric(38, 5)": decimals(f"{NINES[5:]}.99999", "0.00010", "1.00001"),
    "numeric(39, 1)": same(f"{NINES}.9", "NaN"),
    "numeric": same("1.10", "NaN", "-Infinity", "9" * 200 + ".5"),
    "dear_price": decimals("19.99"),
    "money": [("-92233720368547758.08", "-$92,233,720,368,547,758.08")],
    "date": [
        *same(date(1, 1, 1), date(1999, 12, 31), date(9999, 12, 31)),
        *INFINITE,
        ("'5874897-12-31'", None),
    ],
    "time": [*same(time(0), time(23, 59, 59, 999999), time(1, 2, 3, 400000)), ("'24:00'", None)],
    "timetz": same("12:00:00.5+05:30"),
    "timestamp": [
        *same(datetime(1, 1, 1), datetime(1969, 12, 31, 23, 59, 59, 999999), datetime.max),
        *INFINITE,
        ("'294276-12-31'", None),
    ],
    "timestamptz": [*same(datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 30, 1, 2, 3, 4, UTC)), *INFINITE],
    "interval": same("1 year 2 mons -3 days +04:05:06.789", "-178000000 years"),
    "text": same("", "é😀\t\n\\N", "x" * 100_000),
    "varchar(5)": same("ab  "),
    "char(4)": [("'ab'", "ab  ")],
    '"char"': same("x"),
    "name": same("a name"),
    "bytea": [("''", b""), (f"'\\x{bytes(range(256)).hex()}'", bytes(range(256)))],
    "uuid": same("00000000-0000-0000-0000-000000000000", "ffffffff-abcd-4fff-8fff-0123456789ab"),
    "json": same('{"b":  1, "a": 1e400}', "null"),
    "jsonb": same('{"a": [1.10, "é"]}', "null"),
    "inet": same("192.0.2.1", "2001:db8::/32"),
    "macaddr": same("08:00:2b:01:02:03"),
    "bit(3)": same("101"),
    "point": same("(0.30000000000000004,-2)"),
    "tstzrange": same('["2024-01-01 00:00:00+00",)', "empty"),
    "tsvector": [("'a b'", "'a' 'b'")],
    "integer[]": same("{}", "{1,NULL}", "{{1,2},{3,4}}", "[0:1]={5,6}"),
    "text[]": same('{"a b","NULL",NULL}'),
    "mood": same("größer"),
    "pair": same("(,)", '(1,"a b")'),
}
