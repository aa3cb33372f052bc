# With `--env s3` the lake and the Hudi tables are in a bucket.
lake: ${LAKE_URL}
sinks:
  hudi: {path: "${LAKE_URL}-hudi"}
