# With `--env s3` the lake is in a bucket.
lake: ${LAKE_URL}
