SELECT wanted.schema, wanted.name, c.oid::int8 AS oid,
    c.relkind = 'p' AS partitioned,
    c.relreplident AS replica_identity,
    current_setting('server_version_num')::int AS version,
    has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT') AS readable,
    row_security_active(c.oid) AS filtered,
    current_user AS "user",
    coalesce((
        SELECT json_agg(json_build_object(
            'name', a.attname, 'id', a.attnum, 'type_oid', a.atttypid::int8,
            'modifier', a.atttypmod, 'generated', a.attgenerated
        ) ORDER BY a.attnum)
        FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    ), '[]') AS columns,
    coalesce((
        SELECT json_agg(json_build_object(
            'primary', i.indisprimary, 'identifies', i.indisreplident, 'immediate', i.indimmediate,
            'columns', (i.indkey::int2[])[0:i.indnkeyatts - 1]
        ))
        FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indisvalid AND (i.indisprimary OR i.indisreplident)
    ), '[]') AS indexes,
    coalesce((
        WITH RECURSIVE tree(oid, link) AS (
            SELECT c.oid, ''
            UNION ALL
            SELECT i.inhrelid, i.xmin::text FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid
            WHERE c.relkind = 'p'
        )
        SELECT json_agg(json_build_object(
            'name', leaf.oid::regclass::text, 'oid', leaf.oid::int8, 'link', tree.link,
            'file', leaf.relfilenode::int8, 'replica_identity', leaf.relreplident,
            'logged', leaf.relpersistence = 'p' AND leaf.relkind = 'r'
        ) ORDER BY leaf.oid)
        FROM tree JOIN pg_class leaf USING (oid)
        WHERE leaf.relkind <> 'p'
    ), '[]') AS leaves
FROM json_to_recordset($names) AS wanted(schema text, name text)
JOIN pg_namespace n ON n.nspname = wanted.schema::name
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.name::name
WHERE c.relkind IN ('r', 'p')
