// The records that could not be read.

import { query, records } from "../api.js";
import { card, clock, code, grid, html, note, update } from "../dom.js";

export async function lettersPage(container) {
  const [counts, newest] = await Promise.all([
    query("select source, field, count(*), max(rejected_at) from system.dead_letters group by 1, 2 order by 3 desc limit 20"),
    records("select source, position, reason, left(raw, 400) as raw from system.dead_letters order by rejected_at desc limit 100"),
  ]);
  const title = html("h1", {}, "Dead letters");
  if (!newest.length) return update(container, title, note("No record has been rejected."));
  const causes = counts.rows.map(([source, field, letters, last]) => [source, field ?? "–", clock(last), Number(letters)]);
  const letters = newest.map(({ source, position, reason, raw }) => [source, position, reason, code(raw)]);
  const next = ["After mending the settings, run ", code("lakefeed dead-letters replay"), ". To let them go, ", code("lakefeed dead-letters discard"), "."];
  update(
    container,
    html("div", {}, title, note(next)),
    card("By cause", grid(["Source", "Field", "Last", "Records"], causes)),
    card("Newest", html("div", { class: "wrapping" }, grid(["Source", "Position", "Reason", "Record"], letters))),
  );
}
