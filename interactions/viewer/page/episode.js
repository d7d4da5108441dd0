// One episode as a transcript or as tokens, and a group's episodes side by side.

const MOST_IN_GROUP = 256;

const fact = (name, value) => h("div.fact", h("span", name), value instanceof Node ? value : h("b", value));
const folded = (title, value) => h("details", h("summary", title), h("pre", JSON.stringify(value, null, 2)));
const advantageBadge = (value) => h(`span.badge.${tone(value)}`, signed(value));

function heading(view, run, episode, facts) {
  const tabs = { transcript: placeOf(run, episode), tokens: placeOf(run, episode), group: groupOf(run, episode) };
  const title = view === "group" ? `Step ${episode.step}, group ${episode.group}` : `Episode ${episode.id}`;
  return h("div.heading",
    h("div", h("h1", title), h("span.dim", [run, splitName(episode.split), envName(episode.env)].join(" · "))),
    h("div.facts", facts),
    h("div.tabs", Object.entries(tabs).map(([name, query]) => h(name === view ? "a.on" : "a", { href: link(name, query) }, name))));
}

function episodeFacts({ reward, end, turns, learned }) {
  return [
    fact("reward", rewardBadge(reward)),
    learned && fact("advantage", advantageBadge(learned.advantage)),
    fact("ending", end),
    fact("turns", turns),
    learned && fact("trained", `${count(learned.tokens, "token")} in step ${learned.step}`),
  ];
}

/** `full` adds what a narrow column has no room for. */
function conversation(episode, full, skipped = 0) {
  const advantages = episode.learned?.turns ?? [];
  const byTurn = new Set(advantages.map(number)).size > 1;
  const message = (line) => {
    const infos = line.turns.map((turn) => episode.infos[turn]).filter((info) => Object.keys(info).length);
    return [
      line.restarts && h("p.break", "history replaced: the agent sees only what follows"),
      h(line.turns.length ? "section.message.reply" : "section.message",
        h("div.who", line.role,
          line.turns.length > 0 && h("span.dim", `turn ${line.turns.map((turn) => turn + 1).join(", ")}`),
          h("span.grows"),
          line.notes.map((note) => h("span.badge.warn", note)),
          byTurn && line.turns.map((turn) => h(`span.badge.${tone(advantages[turn])}`, `advantage ${signed(advantages[turn])}`)),
          line.reward != null && (full || line.reward !== 0) && h(`span.badge.${tone(line.reward)}`, `reward ${number(line.reward)}`)),
        line.reasoning !== "" && h("details.reasoning", { open: full }, h("summary", "reasoning"), h("div.text", line.reasoning)),
        line.text !== "" && h("div.text", line.text),
        line.calls.map((text) => h("pre.call", text)),
        full && infos.map((info) => folded("info", info))),
    ];
  };
  const lines = episode.lines.slice(skipped).filter((line) => line.text || line.calls.length || line.turns.length);
  return [lines.map(message), episode.error && h("pre.error", episode.error)];
}

async function transcriptView(runs, query) {
  const episode = await call("episode", query);
  const body = h("div.transcript", conversation(episode, true), folded("task, seed and first info", episode.details));
  return { element: [heading("transcript", query.run, episode, episodeFacts(episode)), body] };
}

async function groupView(runs, { run, split, step, group }) {
  const { rows } = await call("episodes", { run, split, group, first: step, last: step, limit: MOST_IN_GROUP });
  if (!rows.length) throw new Error("this run has no such group");
  const episodes = await Promise.all(rows.map((row) => call("episode", placeOf(run, row))));
  episodes.sort((a, b) => ORDERS.best(a, b) || a.id.localeCompare(b.id, "en", { numeric: true }));
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;

  // What all the episodes begin with is shown once.
  const [{ lines }] = episodes;
  const differs = (line, at) => line.turns.length || episodes.some((other) => other.lines[at]?.text !== line.text);
  const shared = Math.max(0, lines.findIndex(differs));
  const column = (episode) =>
    h("article.card",
      h("a.column-head", { href: link("transcript", placeOf(run, episode)) },
        fact(episode.end, episode.id),
        fact("reward", rewardBadge(episode.reward)),
        episode.learned
          ? fact("advantage", advantageBadge(episode.learned.advantage))
          : episode.reward != null && fact("less the mean", advantageBadge(+(episode.reward - mean).toFixed(12)))),
      conversation(episode, false, shared));
  const facts = [fact("episodes", episodes.length), fact("mean reward", number(mean))];
  return {
    element: [
      heading("group", run, episodes[0], facts),
      h("div.opening", conversation({ lines: lines.slice(0, shared) }, false)),
      h("div.columns", episodes.map(column)),
    ],
  };
}

async function tokensView(runs, query) {
  const [episode, sequences] = await Promise.all([call("episode", query), call("tokens", query)]);
  const inspector = h("span.inspector", "Point at a token for its id and probability.");
  const shade = (probability) => `--surprise: ${(1 - probability).toFixed(3)}`;

  function sequenceCard({ tokens, texts, mask, logprobs, turns, legal }, place) {
    const known = (at) => mask[at] && logprobs[at] != null;
    const probability = (at) => (known(at) ? number(Math.exp(logprobs[at])) : "unknown");
    const describe = (at) =>
      [
        `position ${at}`,
        `id ${tokens[at]}`,
        texts && JSON.stringify(texts[at]),
        turns[at] >= 0 && `turn ${turns[at] + 1}`,
        mask[at] ? `probability ${probability(at)}` : turns[at] >= 0 ? "forced" : "fed",
        known(at) && `log ${number(logprobs[at])}`,
        legal[at] && `of ${legal[at]} legal tokens`,
      ].filter(Boolean).join(" · ");
    const token = (id, at) => {
      const text = texts ? texts[at].replaceAll("\r", "\\r") : `${id} `;
      const kind = mask[at] ? "sampled" : turns[at] >= 0 ? "forced" : "fed";
      const style = known(at) ? shade(Math.exp(logprobs[at])) : "";
      return h(`span.${kind}`, { at, style }, text.replaceAll("\n", "↵\n"));
    };
    const onmouseover = ({ target }) => target.at != null && inspector.replaceChildren(printable(describe(target.at)));
    return h("section.card.sequence",
      h("div.who", `sequence ${place + 1} of ${sequences.length}`,
        h("span.dim", `${count(tokens.length, "token")}, ${mask.filter(Boolean).length} sampled`),
        !texts && h("span.badge.warn", "the run has not kept this tokenizer, so these are ids")),
      h("div.tokens", { onmouseover }, tokens.map(token)));
  }

  const legend = h("span.tokens.legend",
    h("span.fed", "fed"), " ", h("span.forced", "forced"), "  sampled, with probability ",
    [1, 0.75, 0.5, 0.25, 0.01].map((probability) => h("span.sampled", { style: shade(probability) }, ` ${probability} `)));
  const body = sequences.length ? sequences.map(sequenceCard) : [h("p.empty", "This agent recorded no tokens.")];
  return { element: [heading("tokens", query.run, episode, episodeFacts(episode)), h("div.bar.sticky", legend, inspector), ...body] };
}
