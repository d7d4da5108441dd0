// What every view uses: elements, addresses and data. Text enters the page only through `h`, as text nodes.

const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const printable = (text) =>
  String(text).replaceAll("\r\n", "\n").replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });

/** An element, as in h("td.number", {title: "…"}, children). Children that are false or absent are left out. */
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  for (const child of children.flat(3)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : printable(child));
  }
  return element;
}

const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const tone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "plain");

function number(value) {
  if (typeof value !== "number") return value ?? "–";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1);
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

/** The address of a view. It holds all that the view depends on, so that any view can be sent as a link. */
function link(view, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return `#${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

function address() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view: view || "curves", query: Object.fromEntries(new URLSearchParams(query)) };
}

const EXPORTED = JSON.parse(document.getElementById("data").textContent);

async function call(name, query = {}) {
  if (EXPORTED) return callExport(name, query);
  const response = await fetch(`api/${name}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.token ?? ""}` },
    body: JSON.stringify(query),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error.message), { status: response.status });
  return answer;
}

/** The server's calls, answered from the data in an exported page. */
function callExport(name, query) {
  if (name === "runs") return EXPORTED;
  const run = EXPORTED.find((each) => each.name === query.run);
  if (name === "curves") return run.curves;
  if (name === "episodes") {
    const found = run.episodes.filter((episode) => matches(episode, query)).sort(ORDERS[query.sort ?? "newest"]);
    const offset = +(query.offset ?? 0);
    return { count: found.length, rows: found.slice(offset, offset + query.limit) };
  }
  const episode = run.episodes.find((each) => each.file === query.file && each.line === +query.line);
  if (!episode) throw new Error("this episode is not in the export");
  return name === "tokens" ? episode.tokens : episode;
}

const ORDERS = {
  newest: (a, b) => b.step - a.step,
  oldest: (a, b) => a.step - b.step,
  best: (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || b.step - a.step,
  worst: (a, b) => (a.reward ?? Infinity) - (b.reward ?? Infinity) || b.step - a.step,
};

function matches(episode, query) {
  const within = (value, low, high) => (low ?? high) == null || (value != null && !(value < low) && !(value > high));
  const said = () => [episode.id, episode.error, episode.lines.map((line) => [line.reasoning, line.text, line.calls])];
  return (
    ["split", "group", "end", "env"].every((key) => query[key] == null || String(episode[key]) === String(query[key])) &&
    within(episode.step, query.first, query.last) &&
    within(episode.reward, query.low, query.high) &&
    (!query.text || said().flat(3).join("\n").toLowerCase().includes(query.text.toLowerCase()))
  );
}
