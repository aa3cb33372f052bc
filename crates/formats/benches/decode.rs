//! The cost of cutting and decoding records of several shapes on one thread.
//!
//! `cargo bench -p lakefeed-formats -- [shape...]`

use std::hint::black_box;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lakefeed_formats::{DecodeOptions, Framing, Message, TableDecoder, decoder};
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What the `files` source decodes at once.
const BLOCK_BYTES: usize = 8 << 20;
const ROUNDS: usize = 15;

fn event(random: &mut Rng) -> Value {
    let (kinds, devices) = (["view", "view", "view", "click", "order"], ["ios", "android", "web"]);
    json!({
        "event_id": format!("{:036x}", random.u128(..)),
        "event_time": format!("2026-03-01T10:{:02}:{:02}.{:03}", random.u8(..60), random.u8(..60), random.u16(..1000)),
        "event_type": random.choice(kinds),
        "user_id": random.u32(..1_000_000),
        "session_id": format!("s{:08x}", random.u32(..)),
        "product_id": random.u32(..100_000),
        "price": f64::from(random.u32(..50_000)) / 100.0,
        "quantity": random.u8(1..6),
        "region": format!("region-{}", random.u8(..30)),
        "device": random.choice(devices),
        "page": format!("/products/{}?ref=home", random.u32(..100_000)),
    })
}

fn change(random: &mut Rng, source: Value) -> Value {
    let (id, op) =
        (random.u32(..2_000_000), ["c", "c", "c", "c", "u", "u", "d"][random.usize(..7)]);
    let order = json!({
        "order_id": id, "user_id": random.u32(..100_000), "product_id": random.u32(..10_000),
        "quantity": random.u8(1..6), "amount": f64::from(random.u32(..100_000)) / 100.0, "status": "new",
    });
    let (before, after) = ((op != "c").then_some(&order), (op != "d").then_some(&order));
    json!({"before": before, "after": after, "source": source, "op": op, "ts_ms": 1_772_323_200_000u64})
}

fn record(shape: &str, random: &mut Rng) -> String {
    let text = |random: &mut Rng, words: [&str; 4]| {
        (0..200).map(|_| words[random.usize(..4)]).collect::<Vec<_>>().join(" ")
    };
    let value = match shape {
        "events" => event(random),
        "shuffled" => {
            let mut members: Vec<_> =
                event(random).as_object().cloned().into_iter().flatten().collect();
            random.shuffle(&mut members);
            members.into_iter().collect()
        }
        "wide" => {
            (0..200).map(|index| (format!("column_{index}"), json!(random.u16(..)))).collect()
        }
        "doubles" => (0..10).map(|index| (format!("x{index}"), json!(random.f64()))).collect(),
        "nested" => {
            (0..8).fold(json!([1, 2]), |inner, _| json!({"id": random.u16(..), "inner": [inner]}))
        }
        "long" => json!({"text": text(random, ["lake", "feed", "snapshot", "tick"])}),
        "escaped" => json!({"text": text(random, ["数据", "größe", "\"q\"", "line\n"])}),
        "orders" => change(random, json!({"db": "shop"})),
        "debezium" => {
            let source = json!({
                "version": "3.0.0.Final", "connector": "mysql", "name": "shop", "ts_ms": 1_772_323_200_000u64,
                "snapshot": "false", "db": "shop", "sequence": null, "table": "orders", "server_id": 1,
                "gtid": null, "file": "binlog.000003", "pos": random.u32(..), "row": 0, "thread": 7, "query": null,
            });
            change(random, source)
        }
        _ => {
            let event = event(random);
            let cells = event.as_object().into_iter().flatten().map(|(_, value)| value.to_string());
            let row = cells.collect::<Vec<_>>().join(",");
            return if shape == "csv" { row.replace('"', "") } else { row };
        }
    };
    value.to_string()
}

fn measure(shape: &str) -> anyhow::Result<()> {
    let (format, key, mut text) = match shape {
        "orders" | "debezium" => ("debezium", json!("order_id"), String::new()),
        "csv" | "quoted" => ("csv", json!([]), "a,b,c,d,e,f,g,h,i,j,k\n".into()),
        _ => ("json", json!([]), String::new()),
    };
    let mut random = Rng::with_seed(1);
    while text.len() < BLOCK_BYTES {
        text += &(record(shape, &mut random) + "\n");
    }
    let settings = serde_json::from_value(json!({"type": "http", "format": format, "key": key}))?;
    let options = DecodeOptions::new("bench", settings, chrono_tz::UTC, ".".into())?;
    let (framing, start) = Framing::detect(options.format(), text.as_bytes(), &options);
    let input = &text.as_bytes()[start..];
    let mut table = TableDecoder::new(&options.table, &options, None)?;
    let mut changes = options.carries_changes().then(|| decoder(&options, None)).transpose()?;
    let (mut best, mut rows) = (Duration::MAX, 0);
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let records: Vec<_> =
            framing.split(input, true).records.into_iter().map(|it| &input[it]).collect();
        let decoded = match (&framing, &mut changes) {
            (Framing::Csv(dialect), _) => table.csv(dialect, &records),
            (_, Some(changes)) => {
                changes.decode(&records.into_iter().map(Message::from).collect::<Vec<_>>())?
            }
            _ => table.json(&records),
        };
        anyhow::ensure!(decoded.rejects.is_empty(), "{:?}", decoded.rejects[0]);
        rows = black_box(decoded).rows();
        best = best.min(began.elapsed());
    }
    let (nanos, speed) =
        (best.as_nanos() as usize / rows, input.len() as f64 / best.as_secs_f64() / 1e6);
    println!("{shape:10} {:5} bytes {nanos:6} ns a record {speed:6.0} MB/s", input.len() / rows);
    Ok(())
}

fn main() -> anyhow::Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global()?;
    let wanted: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let shapes =
        "events shuffled wide doubles nested long escaped orders debezium csv quoted".split(' ');
    shapes
        .filter(|shape| wanted.is_empty() || wanted.iter().any(|it| it == shape))
        .try_for_each(measure)
}
