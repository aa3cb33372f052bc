"""MySQL's column types: for each, SQL literals and the values that the lake must hold for them."""

import struct
from datetime import UTC, date, datetime
from decimal import Decimal


def same(*values):
    return [(f"x'{value.hex()}'" if isinstance(value, bytes) else f"'{value}'", value) for value in values]


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def decimals(*texts):
    return [(text, Decimal(text)) for text in texts]


WIDTHS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
POINT = bytes(4) + b"\x01\x01\x00\x00\x00" + struct.pack("<dd", 1, 2)
MANY_LABELS = ",".join(f"'v{number}'" for number in range(300))
ALL_MEMBERS = ",".join(f"m{number}" for number in range(64))

# YEAR, GEOMETRY and ENUM stand early, since the binlog's lists of signs and collations treat them specially.
COMMON = {
    "year": [("0", 0), *same(1901, 2155)],
    "point": [("point(1, 2)", POINT)],
    "enum('small','größer','') character set latin1": [*same("small", "größer", ""), ("'wrong'", "")],
    **{name: same(-(2 ** (bits - 1)), -1, 0, 2 ** (bits - 1) - 1) for name, bits in WIDTHS.items()},
    **{f"{name} unsigned": same(0, 2 ** (bits - 1), 2**bits - 1) for name, bits in WIDTHS.items()},
    "boolean": [("true", 1), ("false", 0), ("7", 7)],
    "float": [(repr(x), float32(x)) for x in (-3.4028234e38, 1.17549435e-38, 1.2345678, 16777216.0)],
    "double": [(repr(x), x) for x in (-1.7976931348623157e308, 5e-324, 0.1, 1.7976931348623157e308)],
    "decimal(1,0)": decimals("-9", "0", "9"),
    "decimal(9,9)": decimals("-0.999999999", "0.000000001"),
    "decimal(12,2) zerofill": decimals("0.00", "1.50", "9999999999.99"),
    "decimal(38,10)": decimals(f"-{'9' * 28}.{'9' * 10}", "-0.0000000001", f"{'9' * 28}.{'9' * 10}"),
    "decimal(65,30)": same(f"-{'9' * 35}.{'9' * 30}", f"0.{'0' * 30}", f"-0.{'0' * 29}1"),
    "decimal(50,0) zerofill": same("0", "1000000000", "9" * 50),
    "bit(1)": [("0", False), ("1", True)],
    "bit(13)": [("0", 0), ("8191", 8191)],
    "bit(64)": [("1", 1), (str(2**64 - 1), 2**64 - 1)],
    "date": [*same(date(1, 1, 1), date(9999, 12, 31)), ("'0000-00-00'", None), ("'2024-00-05'", None)],
    "datetime": [*same(datetime(1000, 1, 1), datetime(2024, 3, 31, 2, 30)), ("'0000-00-00'", None)],
    "datetime(1)": same(datetime(1969, 12, 31, 23, 59, 59, 900000)),
    "datetime(3)": same(datetime(2024, 2, 29, 0, 0, 0, 1000)),
    "datetime(6)": same(datetime(1000, 1, 1, 0, 0, 0, 1), datetime(9999, 12, 31, 23, 59, 59, 999999)),
    # The session that writes these is 5 hours and 45 minutes east of UTC.
    "timestamp null": [("'1970-01-01 05:45:01'", datetime(1970, 1, 1, 0, 0, 1, 0, UTC)), ("0", None)],
    "timestamp(6) null": [("'2038-01-19 08:59:07.999999'", datetime(2038, 1, 19, 3, 14, 7, 999999, UTC))],
    "time": same("-838:59:59", "00:00:00", "12:34:56", "838:59:59"),
    "time(1)": same("-00:00:00.1", "-01:02:03.9", "838:59:59.0"),
    "time(4)": same("-00:00:01.0001", "23:59:59.9999"),
    "time(6)": same("-838:59:58.999999", "-00:00:00.000001", "00:00:00.000001"),
    "char(5)": [*same("", "é😀"), ("'ab  '", "ab")],
    "char(255)": same("😀" * 255),
    "varchar(10)": same("", "ab  ", "a\0b"),
    "varchar(300) character set latin1": same("café €", "ÿ" * 300),
    "varchar(9) character set cp1251": same("Привет"),
    "varchar(9) character set gbk": same("你好"),
    "varchar(9) character set sjis": same("こんにちは"),
    "char(9) character set utf16": same("a😀"),
    "varchar(9) character set utf32": same("a😀"),
    "tinytext character set ascii": same("x" * 255),
    "text collate utf8mb4_bin": same("", "é" * 30000),
    "longtext": same("y" * 70000),
    "binary(4)": [*same(b"\0\0\0\0", b"\xff\0\0\0", b"abc "), ("'a'", b"a\0\0\0")],
    "varbinary(300)": same(b"", b"\0", bytes(range(256))),
    "mediumblob": same(b"\xff" * 70000),
    f"enum({MANY_LABELS})": same("v0", "v299"),
    "set('a','é','c')": [*same("", "é"), ("'c,a'", "a,c")],
    "set('{}')".format(ALL_MEMBERS.replace(",", "','")): same("m63", ALL_MEMBERS),
    "json": same("null", '{"a": [1, -2.5, "é", true], "bb": {}}'),
}

OWN = {
    "mysql": {},
    "mariadb": {
        "uuid": same("123e4567-e89b-12d3-a456-426655440000", "00000000-0000-0000-0000-000000000000"),
        "inet4": same("0.0.0.0", "192.0.2.0", "255.255.255.255"),
        "inet6": same("::", "2001:db8::", "::ffff:192.0.2.1"),
        "varchar(255) compressed": same("", "short", "long " * 50),
        "blob compressed": same(b"", b"\x01" * 5000),
        "varchar(9) collate utf8mb4_uca1400_ai_ci": same("é"),
    },
}
