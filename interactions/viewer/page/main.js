// Shows the view that the address names, and keeps it up with runs that are still training.

const VIEWS = { curves: curvesView, episodes: listView, transcript: transcriptView, group: groupView, tokens: tokensView };
const [main, nav, statusLine] = ["main", "nav", "#status"].map((selector) => document.querySelector(selector));
let runs, current, leaving;

async function show() {
  const { view, query } = address();
  leaving?.abort();
  const { signal } = (leaving = new AbortController());
  let next;
  try {
    runs ??= await call("runs");
    query.run ??= view === "curves" ? undefined : runs[0].name;
    if (query.run && !runs.some((run) => run.name === query.run)) throw new Error(`no run named ${query.run} is open`);
    if (!Object.hasOwn(VIEWS, view)) throw new Error(`there is no view named ${view}`);
    next = await VIEWS[view](runs, query, signal);
  } catch (error) {
    next = { element: [error.status === 401 ? tokenForm() : h("p.note", error.message)] };
  }
  if (signal.aborted) return;
  current = next;
  main.replaceChildren(...current.element);
  const tab = (name, on, target) => h(on ? "a.on" : "a", { href: link(name, target) }, name);
  nav.replaceChildren(tab("curves", view === "curves"), tab("episodes", view !== "curves", { run: query.run }));
  document.title = `${view} · turngym`;
  scrollTo(0, 0);
  if (runs) showStatus();
}

function showStatus(problem) {
  const total = runs.reduce((sum, run) => sum + run.count, 0);
  const kept = EXPORTED?.reduce((sum, run) => sum + run.episodes.length, 0);
  statusLine.className = problem ? "lost" : EXPORTED ? "" : "live";
  statusLine.textContent = problem ?? (EXPORTED ? `export with ${kept.toLocaleString("en")} of ` : "") + count(total, "episode");
}

function tokenForm() {
  const input = h("input", { type: "password", ariaLabel: "token" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.token = input.value.trim();
    runs = null;
    show();
  };
  return h("form.bar", { onsubmit }, "This server needs its TURNGYM_VIEW_TOKEN:", input, h("button.button", "Open"));
}

async function follow() {
  const [started, stamps] = [performance.now(), (all) => all.map((run) => run.stamp).join()];
  if (runs && !document.hidden) {
    try {
      const latest = await call("runs");
      if (stamps(latest) !== stamps(runs)) await current?.update?.(latest);
      runs = latest;
      showStatus();
    } catch (error) {
      if (runs) showStatus(error.status ? error.message : "the server has stopped");
    }
  }
  // Following a large run must not take the processor from its training.
  setTimeout(follow, Math.max(1000, 10 * (performance.now() - started)));
}

addEventListener("hashchange", show);
show().then(() => EXPORTED || setTimeout(follow, 1000));
