openapi: 3.1.0
info:
  title: Lakefeed
  version: "1"
  description: The routes under /iceberg follow the Iceberg REST catalog specification.
security:
  - token: []
paths:
  /v1/ingest/{source}:
    post:
      operationId: ingest
      summary: Add records to a source of type http
      parameters:
        - {name: source, in: path, required: true, schema: {type: string}}
        - name: Idempotency-Key
          in: header
          description: A request repeated with the same key and body is applied once.
          schema: {type: string}
        - {name: Content-Encoding, in: header, schema: {enum: [gzip, identity]}}
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: [object, array]}
          application/x-ndjson:
            schema: {type: string}
      responses:
        "200":
          description: The records are durable. Rejected ones are in system.dead_letters.
          content:
            application/json:
              schema:
                type: object
                required: [accepted, rejected, snapshot]
                properties:
                  accepted: {type: integer}
                  rejected: {type: integer}
                  snapshot: {type: integer}
        "429": {$ref: "#/components/responses/Error", description: The queue is full; retry.}
        default: {$ref: "#/components/responses/Error"}
  /v1/sql:
    post:
      operationId: sql
      summary: Run a read-only query on one snapshot
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [query]
              additionalProperties: false
              properties:
                query: {type: string}
                params: {type: array, description: "The values of $1, $2 and so on."}
                at: {type: [string, integer], description: "A snapshot number, a time or a tag."}
      responses:
        "200":
          description: The result, in the form that Accept asks for.
          headers:
            Lakefeed-Snapshot: {schema: {type: integer}}
          content:
            application/json:
              schema:
                type: object
                required: [snapshot, columns, rows]
                properties:
                  snapshot: {type: integer}
                  columns:
                    type: array
                    items:
                      type: object
                      properties: {name: {type: string}, type: {type: string}}
                  rows: {type: array, items: {type: array}}
            text/csv: {}
            application/vnd.apache.arrow.stream: {}
        default: {$ref: "#/components/responses/Error"}
  /v1/changes/{table}:
    get:
      operationId: changes
      summary: Follow a table's changes
      parameters:
        - {name: table, in: path, required: true, schema: {type: string}}
        - {name: after, in: query, description: The snapshot to go on from., schema: {type: integer}}
        - {name: Last-Event-ID, in: header, description: Overrides after., schema: {type: integer}}
      responses:
        "200":
          description: The events reset, removed, added, snapshot and error.
          content: {text/event-stream: {}}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      operationId: metrics
      summary: Figures for Prometheus
      responses:
        "200": {description: The Prometheus text format., content: {text/plain: {}}}
        default: {$ref: "#/components/responses/Error"}
  /healthz:
    get:
      operationId: health
      summary: Readiness
      security: []
      responses:
        "200": {description: Ready.}
        "503": {description: Starting or stopping.}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  responses:
    Error:
      description: The request was refused or failed.
      content:
        application/json:
          schema: {type: object, required: [error], properties: {error: {type: string}}}
