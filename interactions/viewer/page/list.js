// The episodes of a run, filtered.

const PAGE = 50;

const rewardBadge = (reward) => (reward == null ? h("span.badge.bad", "failed") : h(`span.badge.${tone(reward)}`, number(reward)));
const placeOf = (run, episode) => ({ run, file: episode.file, line: episode.line });
const groupOf = (run, episode) => ({ run, split: episode.split, step: episode.step, group: episode.group });

async function listView(runs, query) {
  let run = runs.find((each) => each.name === query.run);
  const results = h("div");
  let asked = 0;

  async function update(latest = [run]) {
    run = latest.find((each) => each.name === run.name);
    for (const name of ["split", "end", "env"]) offer(name, run[name]);
    const [mine, { count: total, rows }] = [++asked, await call("episodes", { ...query, limit: PAGE })];
    if (mine === asked) results.replaceChildren(pager(total), total ? table(rows) : h("p.empty", "No episode matches."));
  }

  function pager(total) {
    const offset = +(query.offset ?? 0);
    const turn = (to, text) => h("a.button", { href: link("episodes", { ...query, offset: to || null }) }, text);
    return h("div.bar",
      h("b", { id: "count" }, count(total, "episode")),
      h("span.hint", total > PAGE && `showing ${offset + 1} to ${Math.min(total, offset + PAGE)}`,
        run.damaged > 0 && ` (left out: ${count(run.damaged, "damaged line")})`),
      offset > 0 && turn(Math.max(0, offset - PAGE), "Previous"),
      offset + PAGE < total && turn(offset + PAGE, "Next"));
  }

  function table(rows) {
    const [splits, envs] = [run.split.length > 1, run.env.length > 1];
    const heads = ["Episode", "Group", splits && "Set", envs && "Environment", "Reward", "Ending", "Turns", "Prompt", "Replies"];
    const row = (episode) => {
      const href = link("transcript", placeOf(run.name, episode));
      return h("tr", { onclick: (event) => event.target.closest("a") || (location.hash = href) },
        h("td", h("a", { href }, episode.id || `line ${episode.line}`)),
        h("td", h("a", { href: link("group", groupOf(run.name, episode)) }, `step ${episode.step}, group ${episode.group}`)),
        splits && h("td.dim", splitName(episode.split)),
        envs && h("td.dim", { title: episode.env }, envName(episode.env)),
        h("td", rewardBadge(episode.reward)),
        h("td.dim", episode.end),
        h("td.dim", episode.turns),
        h("td.wide.dim", episode.prompt),
        h("td.wide", episode.replies));
    };
    return h("div.card.scrolls", h("table", h("thead", h("tr", heads.map((text) => text && h("th", text)))), h("tbody", rows.map(row))));
  }

  const field = (name, placeholder, more) => h("input", { name, placeholder, ariaLabel: name, value: query[name] ?? "", ...more });
  const range = (title, low, high, more) =>
    h("div.field", title, h("span", field(low, "from", { type: "number", ...more }), field(high, "to", { type: "number", ...more })));
  const menu = (title, name, options) =>
    h("label.field", title, h("select", { name }, options.map(([value, text]) => h("option", { value, selected: value === query[name] }, text ?? value))));
  const form = h("form.filters", { onsubmit: (event) => event.preventDefault() },
    runs.length > 1 && menu("Run", "run", runs.map((each) => [each.name])),
    menu("Set", "split", [["", "any"]]),
    range("Step", "first", "last", { min: 0 }),
    range("Reward", "low", "high", { step: "any" }),
    menu("Ending", "end", [["", "any"]]),
    menu("Environment", "env", [["", "any"]]),
    h("label.field.grows", "Text", field("text", "anything said", { type: "search" })),
    menu("Order", "sort", Object.keys(ORDERS).map((order) => [order])));

  /** Adds options without disturbing a menu that is open. */
  function offer(name, values) {
    const [select, label] = [form.elements[name], { split: splitName, env: envName }[name] ?? String];
    for (const value of new Set([...values, query[name] ?? ""])) {
      if (![...select.options].some((option) => option.value === value)) {
        select.append(h("option", { value, selected: value === query[name] }, label(value)));
      }
    }
  }

  let typing;
  form.oninput = (event) => {
    clearTimeout(typing);
    if (event.target.name === "run") return (location.hash = link("episodes", { run: event.target.value }));
    typing = setTimeout(() => {
      if (!form.isConnected) return;
      history.replaceState(null, "", link("episodes", { run: run.name, ...Object.fromEntries(new FormData(form)) }));
      query = address().query;
      update().catch((error) => results.replaceChildren(h("p.note", error.message)));
    }, 150);
  };
  await update();
  return { element: [form, results], update };
}

const splitName = (split) => (split === "episodes" || !split ? "played" : split);
const envName = (env) => env.replace(/^[^:]*[\\/](?=[^\\/]*\.py:)/, "");
