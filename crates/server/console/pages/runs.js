// Which intervals each model has covered, and the latest runs.

import { records } from "../api.js";
import { badge, card, clock, duration, grid, html, note, tableLink, tone, update } from "../dom.js";

const SHOWN_INTERVALS = 120;

const LATEST_OF_EACH_INTERVAL = `
  select * from (
    select *, dense_rank() over (partition by model order by interval_start desc) as age,
      row_number() over (partition by model, interval_start order by started_at desc) as attempt_age
    from system.runs where interval_start is not null
  ) where attempt_age = 1 and age <= ${SHOWN_INTERVALS} order by model, interval_start`;

export function runsPage(container) {
  return async () => {
    const [intervals, runs] = await Promise.all([
      records(LATEST_OF_EACH_INTERVAL),
      records("select * from system.runs order by started_at desc limit 50"),
    ]);
    const title = html("h1", {}, "Runs");
    if (!runs.length) return update(container, title, note("No model with a schedule or an interval has run yet."));
    const coverage = [...Map.groupBy(intervals, ({ model }) => model)].map(([model, covered]) => [
      tableLink(model),
      clock(covered[0].interval_start),
      html("div", { class: "intervals" }, covered.map(interval)),
      clock(covered.at(-1).interval_end),
    ]);
    const rows = runs.map((run) => [
      tableLink(run.model),
      badge(run.state),
      run.interval_start ? clock(run.interval_start) : run.kind,
      clock(run.started_at),
      duration(run.seconds),
      run.error ?? "",
    ]);
    update(
      container,
      title,
      coverage.length > 0 && card("Interval coverage", grid(["Model", "From", "Intervals", "To"], coverage)),
      card("Latest runs", grid(["Model", "Result", "Interval", "Started", "Took", ""], rows)),
    );
  };
}

/** One interval, after a marker if some before it have no run. */
function interval({ interval_start, state }, index, all) {
  const followsGap = index > 0 && all[index - 1].interval_end !== interval_start;
  const square = (shade, title) => html("span", { class: shade, title, role: "img", "aria-label": title });
  return [followsGap && square("gap", "not covered"), square(tone(state), `${clock(interval_start)}: ${state}`)];
}
