"""Prints an app's events as JSON lines. One in fifty is sent twice."""

import argparse
import json
import random
import uuid
from datetime import UTC, datetime, timedelta


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--fault", choices=["text", "rename"], help="send `price` as text, or as `unit_price`"
    )
    options = parser.parse_args()

    for _ in range(options.count):
        product = random.randint(1, 8)
        price = product * 7.25
        event = {
            "event_id": str(uuid.uuid4()),
            "event_time": (datetime.now(UTC) - timedelta(hours=random.uniform(0, 48))).isoformat(),
            "event_type": random.choices(["view", "click", "order"], weights=[7, 2, 1])[0],
            "user_id": random.randint(1, 2000),
            "product_id": product,
            "region": random.choice(["north", "south", "east", "west"]),
            "unit_price" if options.fault == "rename" else "price": str(price)
            if options.fault == "text"
            else price,
            "quantity": random.randint(1, 3),
        }
        for _ in range(2 if random.random() < 0.02 else 1):
            print(json.dumps(event))


if __name__ == "__main__":
    main()
