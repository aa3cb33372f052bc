"""Nexmark: people open auctions and bid on them. The queries are in nexmark.sql."""

import re
from dataclasses import dataclass
from pathlib import Path

import duckdb

TABLES = ["side", "person", "auction", "bid"]
BANDS = {
    "": "",
    "low_": " filter (where price < 10000)",
    "middle_": " filter (where price >= 10000 and price < 1000000)",
    "high_": " filter (where price >= 1000000)",
}
COUNTED = {"bids": "*", "bidders": "distinct bidder", "auctions": "distinct auction"}


@dataclass(frozen=True)
class Query:
    sql: str
    figure: str

    def tables(self) -> list[str]:
        return [table for table in TABLES if f"ods.{table}" in self.sql]

    def checksum(self, result: str) -> str:
        """A query for the count of the rows in `result` and the sum of their figures."""
        return f"select count(*) as n, sum(cast({self.figure} as bigint)) as total from {result}"


def queries() -> dict[str, Query]:
    statistics = ", ".join(
        f"count({what}){rows} as {band}{name}"
        for name, what in COUNTED.items()
        for band, rows in BANDS.items()
    )
    text = Path(__file__).with_name("nexmark.sql").read_text().replace("{statistics}", statistics)
    found = re.findall(r"^-- (q\d+) (.*)\n([^;]*);", text, re.MULTILINE)
    return {name: Query(sql, figure) for name, figure, sql in found}


def generate(db: duckdb.DuckDBPyConnection, events: int) -> None:
    """Of every 50 events, one a millisecond, one is a person, three are auctions and the rest are bids.

    Half of the bids go to the auction that is hot at the time, and three in four come from a hot bidder.
    """
    db.execute(f"""
        create schema ods;
        create macro pick(n, salt, choices) as (hash(hash(n) + salt::hugeint) % choices::ubigint)::bigint;
        create macro moment(n) as timestamp '2026-03-01 23:59:50' + to_milliseconds(n);
        create macro letters(n, salt, length) as left(repeat(md5(n || '/' || salt), 4), length);
        create macro a_price(n, salt) as round(100 * 10 ** (pick(n, salt, 600000) / 1e5))::bigint;
        create macro recent(n, newest, hot_in_four, span) as
            if(pick(n, span, 4) < hot_in_four, newest // 100 * 100,
                greatest(0, newest - pick(n, span + 1, span)));
        create macro date_format(t, pattern) as
            if(pattern = 'HH:mm', strftime(t, '%H:%M'), strftime(t, '%Y-%m-%d'));
        create macro tumble(t, size) as time_bucket(size, t, timestamp '1970-01-01');
        create macro hop(t, slide, size) as
            generate_series(tumble(t, slide) - size + slide, tumble(t, slide), slide);

        create table ods.side as select n as id, 'label ' || n as label from range(10000) t(n);
        create table ods.person as select
            n // 50 as id, 'person ' || pick(n, 1, 9999) as name, letters(n, 2, 7) || '@example.com' as email,
            'city ' || pick(n, 3, 10) as city,
            ['AZ', 'CA', 'ID', 'OR', 'WA', 'WY'][1 + pick(n, 4, 6)] as state,
            moment(n) as date_time, letters(n, 5, 120) as extra
            from range(0, {events}, 50) t(n);
        create table ods.auction as select
            n // 50 * 3 + n % 50 - 1 as id, letters(n, 1, 15) as item_name, letters(n, 2, 80) as description,
            a_price(n, 3) as initial_bid, a_price(n, 3) + a_price(n, 4) as reserve, moment(n) as date_time,
            moment(n + 1 + pick(n, 5, 3300)) as expires, recent(n, n // 50, 3, 1000) as seller,
            10 + pick(n, 6, 5) as category, letters(n, 7, 120) as extra
            from range({events}) t(n) where n % 50 between 1 and 3;
        create table ods.bid as select
            recent(n, n // 50 * 3 + 2, 2, 100) as auction, recent(n, n // 50, 3, 1000) as bidder,
            a_price(n, 3) as price,
            coalesce(['Apple', 'Google', 'Facebook', 'Baidu'][1 + pick(n, 4, 8)],
                'channel-' || pick(n, 5, 10000)) as channel,
            'https://example.com/' || letters(n, 6, 3 + n % 3) || '/' || letters(n, 7, 4)
                || '/' || letters(n, 8, 5) || '/item.htm?query=1'
                || if(pick(n, 9, 10) > 0, '&channel_id=' || pick(n, 5, 10000), '') as url,
            moment(n) as date_time, letters(n, 10, 60) as extra
            from range({events}) t(n) where n % 50 > 3""")
