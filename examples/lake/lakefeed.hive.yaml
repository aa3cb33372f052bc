# With `--env hive` a Hive Metastore lists the Iceberg tables, and follows their columns.
sinks:
  metastore: {type: hive, url: "${METASTORE_URL}", tables: ["*"]}
