# Laid over lakefeed.yaml by `--env wall`.
sinks:
  wall:
    type: clickhouse
    url: ${CLICKHOUSE_URL}
    database: wall
    every: 500ms
    tables:
      ads.daily:
      dws.sales_by_minute:
        partition_by: [month(dt)]
