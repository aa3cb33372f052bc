"""What `not_null`, `unique` and `expect` on each model add to the events and orders benchmarks."""

from functools import partial

import events
import orders
from common import compare, parser
from harness import cached


def header(filled: str, unique: str, condition: str) -> str:
    return f"/*---\nchecks: [not_null: {filled}, unique: [{unique}], expect: {condition}]\n---*/"


def main() -> None:
    options = parser(__doc__).parse_args()
    count = int(events.EVENTS * options.scale)
    plain = partial(events.lakefeed, cached(f"bench-events-{count}", partial(events.generate, count)))
    detail = header("user_id", "event_id", "price >= 0")
    sales = header("region", "dt, category, region", "gmv >= 0")
    compare({"plain": plain, "checked": partial(plain, headers=(detail, sales))}, options, count, "events")

    count = int(orders.ORDERS * options.scale)
    plain_orders = partial(orders.lakefeed, cached(f"bench-orders-{count}", partial(orders.generate, count)))
    checked = partial(plain_orders, header=header("region", "user_id", "spent >= 0"))
    compare({"plain": plain_orders, "checked": checked}, options, count * 3 // 2 + count // 20, "changes")


if __name__ == "__main__":
    main()
