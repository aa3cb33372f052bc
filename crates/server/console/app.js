// Picks the page from the address, asks for the token, and keeps the page up to date.

import { Unauthorized, get, mayRead, useToken } from "./api.js";
import { card, code, html, messageOf } from "./dom.js";
import { lettersPage } from "./pages/letters.js";
import { overviewPage } from "./pages/overview.js";
import { queryPage } from "./pages/query.js";
import { runsPage } from "./pages/runs.js";
import { tablePage } from "./pages/table.js";

const REFRESH_MS = 1500;

// A page fills its container. It may return a function that brings the content up to date.
const PAGES = { table: tablePage, query: queryPage, letters: lettersPage, runs: runsPage };

const part = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const [main, trouble] = [part("main"), part("#trouble")];

async function show() {
  if (location.hash.startsWith("#token=")) {
    useToken(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/");
  }
  const [name = "", ...parts] = location.hash.slice(2).split("/").map(decodeURIComponent);
  for (const link of part("nav").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === `#/${name === "table" ? "" : name}` ? "page" : null;
  }
  const container = html("div", { class: "page" });
  main.replaceChildren(container);
  main.focus({ preventScroll: true });
  if (!sessionStorage.getItem("token")) return askForToken();

  let refresh;
  while (container.isConnected) {
    try {
      if (!refresh) {
        const project = await get("v1", "console", "project");
        part("#project").textContent = project.name;
        for (const link of part("nav").querySelectorAll("a")) {
          link.hidden = !!link.dataset.reads && !mayRead(project, link.dataset.reads);
        }
        const page = Object.hasOwn(PAGES, name) ? PAGES[name] : overviewPage;
        refresh = (await page(container, project, ...parts)) ?? (() => {});
      }
      if (!document.hidden) await refresh();
      trouble.hidden = true;
    } catch (error) {
      if (error instanceof Unauthorized) return askForToken(error.message);
      const lost = error instanceof TypeError ? "Lakefeed does not answer, so this page may be out of date: " : "";
      Object.assign(trouble, { hidden: !container.isConnected, textContent: lost + messageOf(error) });
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

function askForToken(refusal) {
  const input = html("input", { type: "password", "aria-label": "Token", autocomplete: "current-password", required: "" });
  const submit = (event) => {
    event.preventDefault();
    useToken(input.value.trim());
    show();
  };
  const form = html("form", { class: "row", submit }, input, html("button", { class: "primary" }, "Sign in"));
  const where = html("p", {}, "Enter ", code("LAKEFEED_TOKEN"), ", the content of ", code(".lakefeed/token"), ", or a token that may read.");
  const why = refusal && html("p", { class: "error", role: "alert" }, refusal);
  main.replaceChildren(html("div", { class: "login" }, card("Sign in", where, form, why)));
  input.focus();
}

addEventListener("hashchange", show);
show();
