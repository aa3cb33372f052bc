// Requests to the server that served this page.

import { Exact } from "./dom.js";

export class Unauthorized extends Error {}

export const useToken = (token) => sessionStorage.setItem("token", token);

async function request(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const reply = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  const text = await reply.text();
  if (reply.ok) return text;
  const Failure = [401, 403].includes(reply.status) ? Unauthorized : Error;
  throw new Failure(text.startsWith("{") ? JSON.parse(text).error : `${reply.status} ${reply.statusText}`);
}

export const parseExact = (text) =>
  JSON.parse(text, (_, value, context) => (typeof value === "number" ? new Exact(context?.source ?? `${value}`) : value));

export const get = async (...parts) => parseExact(await request(parts.map(encodeURIComponent).join("/")));
export const ingest = (source, records) => request(`v1/ingest/${encodeURIComponent(source)}`, records);

/** The snapshot, the columns, and each row as an array. */
export const query = async (query, ...params) => parseExact(await request("v1/sql", { query, params }));

/** Each row as an object. */
export async function records(sql, ...params) {
  const { columns, rows } = await query(sql, ...params);
  return rows.map((row) => Object.fromEntries(columns.map(({ name }, index) => [name, row[index]])));
}

/** Whether the token may read a table. */
export const mayRead = ({ readable }, table) =>
  !readable || readable.some((pattern) => RegExp(`^${pattern.split("*").map(literally).join(".*")}$`).test(table));

const literally = (text) => text.replace(/[\\^$.+?()[\]{}|]/g, "\\$&");

/** A system table's rows, or none if the token may not read it. */
export const system = async (project, table, clauses = "", ...params) =>
  mayRead(project, `system.${table}`) ? records(`select * from system.${table} ${clauses}`, ...params) : [];

export const loadTables = () => get("v1", "console", "tables");

export const quoteTable = (name) =>
  name.split(".").map((part) => (/^[a-z_]\w*$/.test(part) ? part : `"${part.replaceAll('"', '""')}"`)).join(".");

/** A function from a figure's name to its values, each with its first label. */
export async function metrics() {
  const lines = [...(await request("metrics")).matchAll(/^lakefeed_(\w+)(?:\{\w+="((?:[^"\\]|\\.)*)".*\})? (\S+)$/gm)];
  return (name) => lines.filter((line) => line[1] === name).map((line) => ({ label: line[2], value: Number(line[3]) }));
}
